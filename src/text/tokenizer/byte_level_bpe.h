#pragma once

#include <array>
#include <atomic>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/merge_table.h"
#include "text/tokenizer/pair_merger.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/segmenter.h"
#include "text/tokenizer/vocabulary.h"

namespace kamerton {

/// GPT-2's algorithm: cut the text into words, then merge each word's bytes in a learned order.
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
  void merge_word(std::string_view word, PairMerger& merger, std::vector<Token>& tokens) const;
  [[nodiscard]] bool has_token(char byte) const;

  const Vocabulary& vocabulary_;
  PreTokenizerRules rules_;
  PreTokenizer pre_tokenizer_;
  MergeTable merges_;
  std::array<Token, 256> byte_tokens_{};  ///< -1 where the vocabulary has none.
  mutable std::atomic<bool> warned_ = false;
};

}  // namespace kamerton
