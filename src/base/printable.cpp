#include "base/printable.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/utf8.h"

namespace kamerton {
namespace {

/// Whether a whole UTF-8 character is in C0 or C1, or is DEL.
bool is_control(std::string_view character) {
  return character < " " || (character >= "\x7F" && character <= "\u009F");
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  shown.reserve(text.size());
  while (!text.empty()) {
    const std::size_t length = utf8_code_point_length(text);
    const std::string_view character = text.substr(0, std::max<std::size_t>(length, 1));
    text.remove_prefix(character.size());
    if (character == "\n" || character == "\t" || (length > 0 && !is_control(character))) {
      shown += character;
    } else if (character != "\r" || !(text.empty() || text.starts_with('\n'))) {
      for (const unsigned char byte : character) {
        shown += fmt::format("\\x{:02x}", byte);
      }
    }
  }
  return shown;
}

}  // namespace kamerton
