#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/token.h"
#include "text/grammar/grammar.h"
#include "text/grammar/token_trie.h"

namespace kamerton {

/// Holds one reply to a grammar, token by token.
class GrammarMatcher {
 public:
  /// Keeps a reference to `tokens`.
  GrammarMatcher(Grammar grammar, const TokenTrie& tokens);
  GrammarMatcher(GrammarMatcher&& other) noexcept;
  GrammarMatcher& operator=(GrammarMatcher&& other) noexcept;
  ~GrammarMatcher();

  /// The tokens that may come next, as Selection::allowed takes them; valid until `accept`. Tokens
  /// that end generation are among them exactly when the text is complete. Throws ArgumentError if
  /// the grammar is too ambiguous to follow, or if the vocabulary cannot continue the text.
  [[nodiscard]] std::span<const std::uint32_t> allowed();

  /// What `allowed` would give once `tokens` were accepted, which they are not. It is empty if one
  /// of them is not allowed, or if `allowed` might throw.
  [[nodiscard]] std::span<const std::uint32_t> allowed_after(std::span<const Token> tokens);

  /// Throws ArgumentError, and changes nothing, if the token is not allowed.
  void accept(Token token);

  /// Whether the text so far is a whole text of the grammar.
  [[nodiscard]] bool complete() const;

  /// Goes back to the start of a text, and keeps the masks that it has found.
  void restart();
  [[nodiscard]] const Grammar& grammar() const;
  /// The most that its grammar, states and masks have taken.
  [[nodiscard]] std::size_t peak_bytes() const;

 private:
  class Implementation;

  std::unique_ptr<Implementation> implementation_;
};

}  // namespace kamerton
