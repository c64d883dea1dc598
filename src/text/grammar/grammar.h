#pragma once

#include <memory>
#include <string_view>
#include <vector>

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

  /// A control token whose spelling is among `markers`, which must be static, counts as that text.
  Grammar(grammar::Automaton automaton, std::vector<std::string_view> markers);

  [[nodiscard]] const grammar::Automaton& automaton() const { return *automaton_; }
  [[nodiscard]] const std::vector<std::string_view>& markers() const { return markers_; }
  /// True of grammars that were compiled from the same source.
  bool operator==(const Grammar& other) const;

 private:
  std::shared_ptr<const grammar::Automaton> automaton_;
  std::vector<std::string_view> markers_;
};

}  // namespace kamerton
