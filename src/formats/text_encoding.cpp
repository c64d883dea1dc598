#include "formats/text_encoding.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace kamerton {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

/// The name of the wide encoding that `bytes` are in, or null.
const char* find_wide_encoding(std::string_view bytes) {
  constexpr std::array marks{
      std::pair{"\xFF\xFE\0\0"sv, "UTF-32LE"}, std::pair{"\0\0\xFE\xFF"sv, "UTF-32BE"},
      std::pair{"\xFF\xFE"sv, "UTF-16LE"}, std::pair{"\xFE\xFF"sv, "UTF-16BE"}};
  for (const auto& [mark, encoding] : marks) {
    if (bytes.starts_with(mark)) {
      return encoding;
    }
  }
  // With no mark, spaces and Latin letters show UTF-16 by zero bytes on one side.
  std::array<std::size_t, 2> zeros{};
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    zeros[index % 2] += bytes[index] == '\0' ? 1 : 0;
  }
  const auto [fewer, more] = std::ranges::minmax(zeros);
  if (bytes.size() % 2 != 0 || more <= 8 * fewer || more <= bytes.size() / 32) {
    return nullptr;
  }
  return zeros[1] > zeros[0] ? "UTF-16LE" : "UTF-16BE";
}

std::string convert_to_utf8(std::string bytes, const char* encoding, std::string_view source) {
  std::string text(bytes.size() * 3 / 2, '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw FileError("{} is {}, which this system cannot read; save it as UTF-8", source, encoding);
  }
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread != 0) {
    throw FileError("{} is not valid {} at byte {}; save it as UTF-8", source, encoding,
                    bytes.size() - unread);
  }
  text.resize(text.size() - room);
  return text;
}

/// Beside LF line ends, a lone CR is content, such as a progress bar in a log.
std::string normalise_line_ends(std::string_view text) {
  const bool ends_in_cr = text.find('\n') == std::string_view::npos;
  std::string lines;
  lines.reserve(text.size());
  for (const char byte : text) {
    while (byte == '\n' && lines.ends_with('\r')) {
      lines.pop_back();
    }
    lines += byte == '\r' && ends_in_cr ? '\n' : byte;
  }
  return lines;
}

}  // namespace

std::string decode_text(std::string_view bytes, std::string_view source) {
  const char* encoding = find_wide_encoding(bytes);
  std::string text = normalise_line_ends(
      encoding != nullptr ? convert_to_utf8(std::string(bytes), encoding, source) : bytes);
  while (text.starts_with(byte_order_mark)) {
    text.erase(0, byte_order_mark.size());
  }
  const std::size_t good = std::min(valid_utf8_length(text), text.find('\0'));
  if (good < text.size()) {
    throw FileError("{} is not UTF-8 text: line {} has the byte 0x{:02X}; save it as UTF-8", source,
                    std::ranges::count(std::string_view(text).substr(0, good), '\n') + 1,
                    static_cast<unsigned char>(text[good]));
  }
  return text;
}

}  // namespace kamerton
