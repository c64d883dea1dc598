#include "text/grammar/token_trie.h"

#include <algorithm>
#include <limits>
#include <string_view>
#include <utility>

#include "text/tokenizer/tokenizer.h"

namespace kamerton {

TokenTrie::TokenTrie(const Tokenizer& tokenizer) : tokenizer_(&tokenizer) {
  std::vector<std::pair<std::string_view, Token>> pieces;
  for (Token token = 0; token < tokenizer.size(); ++token) {
    if (contains(token)) {
      pieces.emplace_back(tokenizer.piece(token), token);
    }
  }
  std::ranges::sort(pieces);

  std::vector<std::size_t> path;  // The nodes of the previous piece.
  const auto close_down_to = [&](std::size_t depth) {
    for (; path.size() > depth; path.pop_back()) {
      nodes_[path.back()].subtree_end = static_cast<std::uint32_t>(nodes_.size());
    }
  };
  std::string_view previous;
  for (const auto& [piece, token] : pieces) {
    const auto shared =
        static_cast<std::size_t>(std::ranges::mismatch(piece, previous).in1 - piece.begin());
    close_down_to(std::min(shared, piece.size() - 1));
    while (path.size() < piece.size()) {
      nodes_.push_back({.depth = static_cast<std::uint16_t>(path.size()),
                        .byte = static_cast<std::uint8_t>(piece[path.size()])});
      path.push_back(nodes_.size() - 1);
    }
    nodes_.back().token = token;
    height_ = std::max(height_, piece.size());
    previous = piece;
  }
  close_down_to(0);
}

bool TokenTrie::contains(Token token) const {
  const std::size_t length = tokenizer_->piece(token).size();
  return length > 0 && length <= std::numeric_limits<std::uint16_t>::max() &&
         !tokenizer_->is_control(token) && !tokenizer_->ends_generation(token);
}

}  // namespace kamerton
