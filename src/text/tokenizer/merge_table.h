#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/pair_merger.h"
#include "text/tokenizer/vocabulary.h"

namespace kamerton {

/// `tokenizer.ggml.merges`: the pairs of tokens that BPE joins, in the order that it learnt them.
///
/// A merge is filed under the token that it makes, not under the two that it joins. That costs one
/// look-up instead of three while loading, and the bytes of a pair lie together in the word anyway.
class MergeTable {
 public:
  /// Keeps a reference to `vocabulary`. Throws FileError.
  MergeTable(const Metadata& metadata, const Vocabulary& vocabulary, Vocabulary::Unescape unescape);

  /// For two neighbours that spell `bytes` together.
  [[nodiscard]] Merge find(std::string_view bytes, std::size_t left_length) const {
    const std::optional<Token> token = vocabulary_.find(bytes);
    return token ? Merge{rank_of(*token, left_length), *token} : Merge{};
  }

 private:
  /// One way to make a token.
  struct Split {
    std::uint32_t left_length = 0;
    std::uint32_t next = Merge::never;  ///< The rank of another way to make the same token.
  };

  [[nodiscard]] std::uint32_t rank_of(Token token, std::size_t left_length) const;

  const Vocabulary& vocabulary_;
  std::vector<Split> splits_;               ///< By rank.
  std::vector<std::uint32_t> first_ranks_;  ///< By token: the head of its list in `splits_`.
};

}  // namespace kamerton
