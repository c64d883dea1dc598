#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/token.h"

namespace kamerton {

class Tokenizer;

/// A vocabulary's text tokens as a trie over their bytes. Build one per model, when the first
/// grammar arrives. Immutable, so any number of matchers and threads may share it.
class TokenTrie {
 public:
  /// Nodes lie in depth-first order, so a walk is a scan that jumps over the subtrees it rejects.
  /// Tokens with the same bytes end in sibling nodes.
  struct Node {
    std::uint32_t subtree_end = 0;  ///< The first node that is not this one or below it.
    Token token = -1;               ///< The token that ends here, if any.
    std::uint16_t depth = 0;        ///< The bytes before this one.
    std::uint8_t byte = 0;
  };

  /// Keeps a reference to `tokenizer`.
  explicit TokenTrie(const Tokenizer& tokenizer);

  [[nodiscard]] const Tokenizer& tokenizer() const { return *tokenizer_; }
  /// False for control tokens, tokens that end generation, and those without bytes.
  [[nodiscard]] bool contains(Token token) const;
  [[nodiscard]] std::span<const Node> nodes() const { return nodes_; }
  /// The bytes in the longest token.
  [[nodiscard]] std::size_t height() const { return height_; }

 private:
  const Tokenizer* tokenizer_;
  std::vector<Node> nodes_;
  std::size_t height_ = 0;
};

}  // namespace kamerton
