#include "cli/console.h"

#include <cerrno>
#include <cstdio>

#include "base/error.h"
#include "base/utf8.h"

namespace kamerton::cli {

void write_output(std::string_view text) {
  if (!text.empty() && (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() ||
                        std::fflush(stdout) != 0)) {
    throw FileError("cannot write the output: {}; send it somewhere else", system_message(errno));
  }
}

void write_status(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stderr);
}

std::string json_string(std::string_view text) {
  constexpr std::string_view special = "\"\\\n\r\t";
  constexpr std::string_view letters = "\"\\nrt";
  std::string json = "\"";
  for (const char byte : repair_utf8(text)) {
    if (const std::size_t index = special.find(byte); index != std::string_view::npos) {
      json += {'\\', letters[index]};
    } else if (static_cast<unsigned char>(byte) < ' ') {
      json += fmt::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      json += byte;
    }
  }
  return json + '"';
}

}  // namespace kamerton::cli
