#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

/// Python's view of a string as code points. A byte that is not valid UTF-8 is a letter of its own.
namespace kamerton::jinja {

struct Letter {
  char32_t code;  ///< U+FFFD for an invalid byte.
  std::string_view bytes;
};

/// `text` is not empty.
Letter first_letter(std::string_view text);
Letter last_letter(std::string_view text);
std::size_t count_letters(std::string_view text);
/// The bytes in the first `letters` of `text`, or in all of it.
std::size_t letter_offset(std::string_view text, std::size_t letters);

std::string encode_letter(char32_t code);

bool is_space(char32_t code);
bool is_printable(char32_t code);
bool is_upper(char32_t code);
bool is_lower(char32_t code);
bool is_alphabetic(char32_t code);
bool is_digit(char32_t code);

std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);

/// Appends `text` to `output` with its marks. `rewrite` may put a replacement for a letter in its
/// second argument, which arrives empty.
void rewrite_letters(const MarkedText& text, Text& output,
                     const std::function<void(Letter, std::string&)>& rewrite);

/// The number that `text` spells, white space aside, in any locale.
std::optional<std::int64_t> read_integer(std::string_view text, int base = 10);
std::optional<double> read_real(std::string_view text);

std::string upper_case(Letter letter);
std::string lower_case(Letter letter);

}  // namespace kamerton::jinja
