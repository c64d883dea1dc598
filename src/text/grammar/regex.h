#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/grammar/pattern.h"

/// Regular expressions, as patterns with no literals or rules.
namespace kamerton::grammar {

/// The texts that match every required pattern and no forbidden one.
struct Regex {
  std::vector<Pattern> required;
  std::vector<Pattern> forbidden;
};

/// Narrows `regex` to the texts in which a schema's `pattern`, an ECMAScript regular expression,
/// finds a match. Throws UnsupportedError, and then changes nothing.
void add_regex(Regex& regex, std::string_view source);
/// The texts of one of our own expressions, which has no lookahead.
Pattern read_regex(std::string_view source);

Pattern any_text(std::uint32_t least = 0, std::uint32_t most = unbounded);
/// The texts that hold `part`, which is valid UTF-8.
Pattern text_holding(std::string_view part);

/// In code points. Both stop at `unbounded`.
struct Lengths {
  std::uint64_t least = 0;
  std::uint64_t most = 0;
};

Lengths lengths_of(const Pattern& pattern);

/// Narrows `regex` to exactly its texts of `least` to `most` code points. That takes the lengths to
/// fit already, or to vary by one repeated code point; otherwise the result is false, and `regex`
/// is spoilt.
bool limit_length(Pattern& regex, std::uint32_t least, std::uint32_t most);

/// Narrows `regex` to some of its texts of up to `most` code points, by giving all its repetitions
/// the largest common limit that fits. Changes nothing, and returns false, if none does.
bool shorten(Pattern& regex, std::uint32_t most);

/// Whether a recognizer has few counts to keep apart, however ambiguous a text is.
bool is_cheap_to_follow(const Pattern& regex);

}  // namespace kamerton::grammar
