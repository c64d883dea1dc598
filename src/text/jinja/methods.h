#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "text/jinja/value.h"

/// The methods of Python's strings, lists and dicts, and the parts of them that filters share.
namespace kamerton::jinja {

/// Null if `value` has no such method.
Function find_method(const Value& value, std::string_view name);

/// Calls a string's method.
Value call_method(const Value& text, std::string_view name, const Arguments& arguments);

/// As string_view::find, but in linear time and charged to the Budget.
std::size_t find_text(std::string_view text, std::string_view part);
/// The bytes [begin, end) of a string.
Value substring(const Value& text, std::size_t begin, std::size_t end);
/// An undefined `separator` is empty.
Value join(std::span<const Value> items, const Value& separator);
List split_lines(const Value& text, bool keep_ends);
/// Upper case at the start and after each code point for which `ends_word` holds, lower case
/// elsewhere.
Value capitalize_words(const Value& text, bool (*ends_word)(char32_t));

}  // namespace kamerton::jinja
