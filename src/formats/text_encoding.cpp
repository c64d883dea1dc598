#include "formats/text_encoding.h"

#include <unicode/ucnv.h>
#include <unicode/ustring.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>

#include "base/error.h"

namespace kamerton {
namespace {

/// ICU counts in 32 bits, and a byte can become three.
constexpr std::size_t max_bytes = std::size_t{512} << 20;

std::string to_utf8(std::u16string_view units) {
  std::string text(3 * units.size(), '\0');
  std::int32_t length = 0;
  UErrorCode status = U_ZERO_ERROR;
  u_strToUTF8(text.data(), static_cast<std::int32_t>(text.size()), &length, units.data(),
              static_cast<std::int32_t>(units.size()), &status);
  KAMERTON_ASSERT(U_SUCCESS(status));
  text.resize(length);
  return text;
}

/// Throws FileError at the first byte that is not in the encoding.
std::u16string to_utf16(std::string_view bytes, const char* encoding, std::string_view source) {
  UErrorCode status = U_ZERO_ERROR;
  const std::unique_ptr<UConverter, void (*)(UConverter*)> converter(ucnv_open(encoding, &status),
                                                                     ucnv_close);
  ucnv_setToUCallBack(converter.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  std::u16string units(bytes.size(), u'\0');
  char16_t* written = units.data();
  const char* read = bytes.data();
  ucnv_toUnicode(converter.get(), &written, written + units.size(), &read, read + bytes.size(),
                 nullptr, /*flush=*/1, &status);
  units.resize(written - units.data());
  if (U_FAILURE(status)) {
    std::array<char, 32> invalid{};
    std::int8_t count = invalid.size();
    status = U_ZERO_ERROR;
    ucnv_getInvalidChars(converter.get(), invalid.data(), &count, &status);
    throw FileError("{} is not {} text: line {} has the byte 0x{:02X}; save it as UTF-8", source,
                    encoding, std::ranges::count(units, u'\n') + 1,
                    static_cast<unsigned char>(invalid.front()));
  }
  return units;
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
  if (bytes.size() > max_bytes) {
    throw FileError("{} is too large to be text; check the path", source);
  }
  UErrorCode status = U_ZERO_ERROR;
  const char* marked = ucnv_detectUnicodeSignature(
      bytes.data(), static_cast<std::int32_t>(bytes.size()), nullptr, &status);
  if (marked == nullptr && bytes.find('\0') != std::string_view::npos) {
    throw FileError(
        "{} holds NUL bytes, so it is not text, or is UTF-16 with no byte-order mark; save it as "
        "UTF-8, or with the mark",
        source);
  }
  std::u16string units = to_utf16(bytes, marked != nullptr ? marked : "UTF-8", source);
  if (units.find(u'\0') != std::u16string::npos) {
    throw FileError("{} is not text: it holds NUL characters; check the path", source);
  }
  units.erase(0, units.find_first_not_of(u'\uFEFF'));
  return normalise_line_ends(to_utf8(units));
}

}  // namespace kamerton
