#pragma once

#include <memory>
#include <string_view>
#include <utility>

namespace kamerton {

namespace grammar {
struct Automaton;
}

/// A set of texts that a reply may be held to. Immutable, cheap to copy and independent of any
/// vocabulary.
class Grammar {
 public:
  /// Throws ArgumentError, with a line number, for a grammar that is malformed, too large
  /// or matches nothing, and UnsupportedError for one that names tokens.
  static Grammar from_gbnf(std::string_view source);

  /// Every text of the grammar is JSON that is valid under the schema. Throws UnsupportedError
  /// naming a keyword that cannot be enforced, and ArgumentError for a malformed schema.
  static Grammar from_json_schema(std::string_view schema);

  [[nodiscard]] const grammar::Automaton& automaton() const { return *automaton_; }

 private:
  explicit Grammar(std::shared_ptr<const grammar::Automaton> automaton)
      : automaton_(std::move(automaton)) {}

  std::shared_ptr<const grammar::Automaton> automaton_;
};

}  // namespace kamerton
