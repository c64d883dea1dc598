#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pair_merger.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/segmenter.h"
#include "text/tokenizer/vocabulary.h"

namespace kamerton {

/// GPT-2's algorithm: cut the text into words, then merge each word's bytes in a learned order.
///
/// A merge is filed under the token that it makes, not under the two that it joins. That costs one
/// look-up instead of three while loading, and the bytes of a pair lie together in the word anyway.
class ByteLevelBpe final : public Segmenter {
 public:
  /// Undoes the alphabet that makes every byte printable, where "Ġ" is a space.
  static void unescape(std::string_view spelling, std::string& bytes);

  /// Keeps a reference to `vocabulary`. Throws FileError and UnsupportedError.
  ByteLevelBpe(const Metadata& metadata, const Vocabulary& vocabulary);

  void segment(std::string_view text, std::vector<Token>& tokens) const override;
  [[nodiscard]] SpacePrefix space_prefix() const override { return SpacePrefix::none; }
  [[nodiscard]] bool usually_adds_bos() const override { return rules_.adds_bos; }

 private:
  /// One way to make a token.
  struct Split {
    std::uint32_t left_length = 0;
    std::uint32_t next = Merge::never;  ///< The rank of another way to make the same token.
  };

  void read_merges(const Metadata& metadata);
  [[nodiscard]] std::uint32_t rank_of(Token token, std::size_t left_length) const;
  void merge_word(std::string_view word, PairMerger& merger, std::vector<Token>& tokens) const;
  [[nodiscard]] bool has_token(char byte) const;

  const Vocabulary& vocabulary_;
  PreTokenizerRules rules_;
  PreTokenizer pre_tokenizer_;
  std::array<Token, 256> byte_tokens_{};    ///< -1 where the vocabulary has none.
  std::vector<Split> splits_;               ///< By rank.
  std::vector<std::uint32_t> first_ranks_;  ///< By token: the head of its list in `splits_`.
  mutable std::atomic<bool> warned_ = false;
};

}  // namespace kamerton
