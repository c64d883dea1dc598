#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/merge_table.h"
#include "text/tokenizer/pair_merger.h"
#include "text/tokenizer/segmenter.h"
#include "text/tokenizer/vocabulary.h"

namespace kamerton {

/// SentencePiece's BPE: merge the code points of the whole text into ever larger tokens, the
/// highest score first, and spell a code point that has no token in byte tokens. Gemma 4
/// has a list of merges in place of the scores.
class SentencePiece final : public Segmenter {
 public:
  /// Turns each "▁" into the space that it stands for.
  static void unescape(std::string_view spelling, std::string& bytes);

  /// Keeps a reference to `vocabulary`. Throws FileError.
  SentencePiece(const Metadata& metadata, const Vocabulary& vocabulary);

  void segment(std::string_view text, std::vector<Token>& tokens) const override;
  [[nodiscard]] SpacePrefix space_prefix() const override { return space_prefix_; }
  [[nodiscard]] bool usually_adds_bos() const override { return true; }

 private:
  /// The length of the shortest start of `text` that no token can reach out of.
  [[nodiscard]] std::size_t word_length(std::string_view text) const;
  void merge_word(std::string_view word, PairMerger& merger, std::vector<Token>& tokens) const;
  void fall_back(std::string_view code_point, std::vector<Token>& tokens) const;

  const Vocabulary& vocabulary_;
  SpacePrefix space_prefix_;
  /// As Metaspace in `tokenizers` has it: a text that starts with a space gets no other.
  bool shares_prefix_;
  bool splits_at_spaces_;
  Token unknown_;
  std::optional<MergeTable> merges_;
  std::vector<std::uint32_t> ranks_;      ///< By token, if there are no merges.
  std::array<Token, 256> byte_tokens_{};  ///< -1 where the vocabulary has none.
  std::bitset<256> precedes_space_;       ///< The bytes that come before a space in some token.
};

}  // namespace kamerton
