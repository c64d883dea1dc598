#include "cli/text_input.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "formats/text_encoding.h"

namespace kamerton::cli {
namespace {

using namespace std::string_view_literals;

/// Far beyond any context or test text. It stops an endless pipe, or a model given by mistake.
constexpr std::size_t max_text_bytes = std::size_t{256} << 20;

std::string_view name_of(const std::string& path) {
  return path == "-" ? "stdin"sv : path;
}

/// A pipe's writer may be slow, or may be a script that never writes or closes it. There is no
/// telling which, so the user learns what the wait is for.
void explain_wait(const std::string& path) {
  log::info("waiting for {} to end{}", name_of(path),
            path != "-"                 ? ""
            : isatty(STDIN_FILENO) != 0 ? "; Ctrl-D ends it"
                                        : "; if nothing will come, add </dev/null to the command");
}

}  // namespace

std::string read_bytes(const std::string& path) {
  const Descriptor file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string bytes;
  std::array<char, 65536> block{};
  constexpr int moment_ms = 500;
  constexpr int for_ever = -1;
  for (int patience_ms = moment_ms; file.get() >= 0;) {
    if (pollfd input{.fd = file.get(), .events = POLLIN}; poll(&input, 1, patience_ms) == 0) {
      explain_wait(path);
      patience_ms = for_ever;
      continue;
    }
    const ssize_t count = read(file.get(), block.data(), block.size());
    if (count == 0) {
      return bytes;
    }
    if (count > 0) {
      bytes.append(block.data(), count);
    } else if (errno != EINTR && errno != EAGAIN) {
      break;
    }
    if (bytes.size() > max_text_bytes) {
      throw FileError("{} holds more than {}; give a shorter text", name_of(path),
                      format_bytes(max_text_bytes));
    }
  }
  throw FileError("cannot read {}: {}; check the path", name_of(path), system_message(errno));
}

std::string read_text(const std::string& path) {
  return decode_text(read_bytes(path), name_of(path));
}

std::string read_prompt(const std::string& path) {
  std::string text = read_text(path);
  if (text.ends_with('\n')) {
    text.pop_back();
  }
  return text;
}

}  // namespace kamerton::cli
