// Usage: fuzzer --target=NAME [LIBFUZZER'S ARGUMENTS]
//        fuzzer --seeds=FOLDER     writes each target's seeds to FOLDER/NAME

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>

#include "base/log.h"
#include "fuzz/target.h"

namespace kamerton::fuzz {
namespace {

const Target* chosen = nullptr;

std::optional<std::string_view> find_flag(std::span<char*> arguments, std::string_view prefix) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(prefix)) {
      return argument.substr(prefix.size());
    }
  }
  return std::nullopt;
}

void write_seeds(const std::filesystem::path& folder) {
  for (const Target* target : targets()) {
    std::filesystem::create_directories(folder / target->name);
    for (int index = 0; const std::string& seed : target->seeds()) {
      write_file(folder / target->name / fmt::format("seed-{}", index++), seed);
    }
  }
}

// NOLINTBEGIN(concurrency-mt-unsafe): libFuzzer has started no thread yet.
void start(std::span<char*> arguments) {
  log::set_level(log::Level::off);
  if (const auto folder = find_flag(arguments, "--seeds=")) {
    write_seeds(*folder);
    std::exit(EXIT_SUCCESS);
  }
  const auto all = targets();
  const auto found =
      std::ranges::find(all, find_flag(arguments, "--target=").value_or(""), &Target::name);
  if (found == all.end()) {
    fmt::print(stderr, "error: give --target=NAME, with one of:");
    for (const Target* target : all) {
      fmt::print(stderr, " {}", target->name);
    }
    fmt::print(stderr, "\n");
    std::exit(EXIT_FAILURE);
  }
  chosen = *found;
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace kamerton::fuzz

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  kamerton::fuzz::start(std::span(*arguments, *count));
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  kamerton::fuzz::chosen->check({reinterpret_cast<const char*>(bytes), size});
  return 0;
}
