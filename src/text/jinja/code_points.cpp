#include "text/jinja/code_points.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <locale>
#include <sstream>

namespace kamerton::jinja {
namespace {

utf8proc_int32_t signed_code(char32_t code) {
  return static_cast<utf8proc_int32_t>(code);
}
utf8proc_category_t category(char32_t code) {
  return utf8proc_category(signed_code(code));
}

std::string respell(CodePoint code_point, utf8proc_int32_t code) {
  return code == signed_code(code_point.code) ? std::string(code_point.bytes)
                                              : encode_code_point(static_cast<char32_t>(code));
}

}  // namespace

CodePoint first_code_point(std::string_view text) {
  utf8proc_int32_t code = 0;
  const auto length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                       static_cast<utf8proc_ssize_t>(text.size()), &code);
  if (length <= 0) {
    return {U'\uFFFD', text.substr(0, 1)};
  }
  return {static_cast<char32_t>(code), text.substr(0, static_cast<std::size_t>(length))};
}

CodePoint last_code_point(std::string_view text) {
  for (std::size_t length = std::min<std::size_t>(4, text.size()); length > 1; --length) {
    const CodePoint code_point = first_code_point(text.substr(text.size() - length));
    if (code_point.bytes.size() == length) {
      return code_point;
    }
  }
  return first_code_point(text.substr(text.size() - 1));
}

std::size_t count_code_points(std::string_view text) {
  Budget::spend(text.size() / 8);
  std::size_t count = 0;
  for (; !text.empty(); ++count) {
    text.remove_prefix(first_code_point(text).bytes.size());
  }
  return count;
}

std::size_t code_point_offset(std::string_view text, std::size_t code_points) {
  std::size_t offset = 0;
  for (; code_points > 0 && offset < text.size(); --code_points) {
    offset += first_code_point(text.substr(offset)).bytes.size();
  }
  return offset;
}

std::string encode_code_point(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto length = utf8proc_encode_char(signed_code(code), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

bool is_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ') || code == 0x85 ||
         (category(code) >= UTF8PROC_CATEGORY_ZS && category(code) <= UTF8PROC_CATEGORY_ZP);
}

bool is_printable(char32_t code) {
  return code == ' ' ||
         (category(code) != UTF8PROC_CATEGORY_CN && category(code) < UTF8PROC_CATEGORY_ZS);
}

bool is_upper(char32_t code) {
  return category(code) == UTF8PROC_CATEGORY_LU;
}
bool is_lower(char32_t code) {
  return category(code) == UTF8PROC_CATEGORY_LL;
}
bool is_digit(char32_t code) {
  return category(code) == UTF8PROC_CATEGORY_ND;
}

bool is_alphabetic(char32_t code) {
  return category(code) >= UTF8PROC_CATEGORY_LU && category(code) <= UTF8PROC_CATEGORY_LO;
}

std::string_view strip_left(std::string_view text) {
  while (!text.empty() && is_space(first_code_point(text).code)) {
    Budget::spend(1);
    text.remove_prefix(first_code_point(text).bytes.size());
  }
  return text;
}

std::string_view strip_right(std::string_view text) {
  while (!text.empty() && is_space(last_code_point(text).code)) {
    Budget::spend(1);
    text.remove_suffix(last_code_point(text).bytes.size());
  }
  return text;
}

void rewrite_code_points(const MarkedText& text, Text& output,
                         const std::function<void(CodePoint, std::string&)>& rewrite) {
  std::size_t position = 0;
  std::string replacement;
  const auto rewrite_up_to = [&](std::size_t end, Origin origin) {
    const std::string_view run = std::string_view(text.text()).substr(0, end);
    Budget::spend((end - position) / 2);
    std::size_t copied = position;
    while (position < end) {
      const CodePoint code_point = first_code_point(run.substr(position));
      replacement.clear();
      rewrite(code_point, replacement);
      if (!replacement.empty() && replacement != code_point.bytes) {
        output.append(run.substr(copied, position - copied), origin);
        output.append(replacement, origin);
        copied = position + code_point.bytes.size();
      }
      position += code_point.bytes.size();
    }
    output.append(run.substr(copied), origin);
  };
  for (const MarkedText::Range& range : text.user_ranges()) {
    rewrite_up_to(range.begin, Origin::markup);
    rewrite_up_to(range.end, Origin::user);
  }
  rewrite_up_to(text.text().size(), Origin::markup);
}

std::optional<std::int64_t> read_integer(std::string_view text, int base) {
  Budget::spend_on_bytes(text.size());
  text = strip_left(strip_right(text));
  text.remove_prefix(text.starts_with('+') ? 1 : 0);
  std::int64_t number = 0;
  const char* const end = std::to_address(text.end());
  const auto read = std::from_chars(std::to_address(text.begin()), end, number, base);
  return read.ec == std::errc() && read.ptr == end ? std::optional(number) : std::nullopt;
}

std::optional<double> read_real(std::string_view text) {
  // A stream, because libc++ has no from_chars for floats before version 20.
  Budget::spend(10 + text.size());
  std::istringstream stream{std::string(strip_left(strip_right(text)))};
  stream.imbue(std::locale::classic());
  double number = 0;
  return stream >> number && stream.eof() ? std::optional(number) : std::nullopt;
}

std::string upper_case(CodePoint code_point) {
  return code_point.code == U'ß'
             ? "SS"
             : respell(code_point, utf8proc_toupper(signed_code(code_point.code)));
}

std::string lower_case(CodePoint code_point) {
  return code_point.code == U'İ'
             ? "i\u0307"
             : respell(code_point, utf8proc_tolower(signed_code(code_point.code)));
}

}  // namespace kamerton::jinja
