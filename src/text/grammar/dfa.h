#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "text/grammar/automaton.h"
#include "text/grammar/regex.h"

namespace kamerton::grammar {

/// A deterministic automaton over code points. It can hold a text to several expressions at once,
/// and gives each text one reading, so that a recognizer's work for a code point is constant.
class Dfa {
 public:
  /// Takes its steps from `allowance`. Nothing if it would need too many.
  static std::optional<Dfa> build(const Regex& regex, std::size_t& allowance);

  [[nodiscard]] bool matches_nothing() const;
  /// `text` is valid UTF-8.
  [[nodiscard]] bool matches(std::string_view text) const;
  /// A rule for its texts, with each set of code points written as `spell` has it.
  Pattern add_to(Builder& builder, Pattern (*spell)(Pattern)) const;

 private:
  class Construction;

  struct Edge {
    std::uint32_t label = 0;
    std::uint32_t target = 0;
  };

  struct State {
    bool accepts = false;
    std::vector<Edge> edges;
  };

  std::vector<CodePointSet> labels_;
  std::vector<State> states_;  ///< The first is the start.
};

}  // namespace kamerton::grammar
