// Usage: tokenizer_driver MODEL.gguf TEXTS
// TEXTS holds texts that each follow their length in bytes and a newline. Prints a line of token
// ids for each, and the time taken to stderr.

#include <fmt/core.h>

#include <charconv>
#include <chrono>
#include <span>

#include "base/error.h"
#include "base/storage.h"
#include "formats/gguf/reader.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

void tokenize(const char* model, const char* texts) {
  const Metadata metadata = GgufFile::read_metadata(model);
  auto start = Clock::now();
  const Tokenizer tokenizer(metadata);
  const Milliseconds loading = Clock::now() - start;

  const auto storage = Storage::map(texts);
  std::string_view rest(reinterpret_cast<const char*>(storage->bytes().data()),
                        storage->bytes().size());
  Milliseconds encoding{};
  while (!rest.empty()) {
    std::size_t length = 0;
    std::from_chars(rest.data(), rest.data() + rest.size(), length);
    rest = rest.substr(rest.find('\n') + 1);
    const MarkedText text(rest.substr(0, length), Origin::markup);
    rest = rest.substr(length);
    start = Clock::now();
    const std::vector<Token> tokens = tokenizer.encode(text, Framing::none);
    encoding += Clock::now() - start;
    for (const Token token : tokens) {
      fmt::print("{} ", token);
    }
    fmt::print("\n");
  }
  fmt::print(stderr, "loaded in {:.1f} ms, encoded {} bytes in {:.1f} ms\n", loading.count(),
             storage->bytes().size(), encoding.count());
}

}  // namespace
}  // namespace kamerton

int main(int count, char** arguments) try {
  KAMERTON_ASSERT(count == 3);
  kamerton::tokenize(arguments[1], arguments[2]);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
