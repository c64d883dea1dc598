#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

/// Python's view of a string as code points. A byte that is not valid UTF-8 is a code point of its
/// own.
namespace kamerton::jinja {

struct CodePoint {
  char32_t code;  ///< U+FFFD for an invalid byte.
  std::string_view bytes;
};

/// `text` is not empty.
CodePoint first_code_point(std::string_view text);
CodePoint last_code_point(std::string_view text);
std::size_t count_code_points(std::string_view text);
/// The bytes in the first `code_points` of `text`, or in all of it.
std::size_t code_point_offset(std::string_view text, std::size_t code_points);

std::string encode_code_point(char32_t code);

bool is_space(char32_t code);
bool is_printable(char32_t code);
bool is_upper(char32_t code);
bool is_lower(char32_t code);
bool is_alphabetic(char32_t code);
bool is_digit(char32_t code);

std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);

/// Appends `text` to `output` with its marks. `rewrite` may put a replacement for a code point in
/// its second argument, which arrives empty.
void rewrite_code_points(const MarkedText& text, Text& output,
                         const std::function<void(CodePoint, std::string&)>& rewrite);

/// The number that `text` spells, white space aside, in any locale.
std::optional<std::int64_t> read_integer(std::string_view text, int base = 10);
std::optional<double> read_real(std::string_view text);

std::string upper_case(CodePoint code_point);
std::string lower_case(CodePoint code_point);

}  // namespace kamerton::jinja
