#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "text/grammar/automaton.h"

/// Patterns for the insides of JSON strings.
namespace kamerton::grammar {

/// Respells the code points of `pattern` as JSON: escaped where they must be, and only there.
Pattern escape_code_points(Pattern pattern);

/// Any one code point, in any spelling but a surrogate pair.
Pattern any_string_code_point();

/// Any text but `names`.
Pattern text_other_than(std::span<const std::string> names, Builder& builder);

/// The regular expression for the schema keyword `format`, if it is a known one.
std::optional<std::string> format_regex(std::string_view format);

}  // namespace kamerton::grammar
