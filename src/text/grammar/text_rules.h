#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/automaton.h"
#include "text/grammar/conjunction.h"

/// What a schema asks of a string. These functions tell `document` what they cannot enforce.
namespace kamerton::grammar {

struct TextRules {
  std::vector<std::string> patterns;
  std::vector<std::string> formats;  ///< Those that `format_regex` knows.
  std::uint32_t least = 0;
  std::uint32_t most = unbounded;

  [[nodiscard]] bool has_regex() const { return !patterns.empty() || !formats.empty(); }
};

/// The insides of the JSON strings that follow the rules.
Pattern escaped_text(const TextRules& rules, Document& document, Builder& builder);

/// The texts that follow the rules and do not hold `terminator`, with no escapes.
Pattern bare_text(const TextRules& rules, std::string_view terminator, Document& document,
                  Builder& builder);

/// The texts that hold none of `parts`, which are a few short words of our own.
Pattern text_without(std::span<const std::string_view> parts, Builder& builder);

/// Tells whether a text follows the rules.
std::function<bool(std::string_view)> text_test(const TextRules& rules, Document& document);

}  // namespace kamerton::grammar
