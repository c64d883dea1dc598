#pragma once

#include <cstdint>
#include <string_view>

#include "text/grammar/pattern.h"

namespace kamerton::grammar {

/// The texts in which a schema's `pattern`, an ECMAScript regular expression, finds a match. The
/// result has no literals or rules. Throws UnsupportedError.
Pattern read_regex(std::string_view source);

/// Narrows a result of `read_regex` to texts of `least` to `most` letters. That takes the lengths
/// to fit already, or to vary by one repeated letter; otherwise the result is false.
bool limit_length(Pattern& regex, std::uint32_t least, std::uint32_t most);

}  // namespace kamerton::grammar
