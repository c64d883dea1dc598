#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/segmenter.h"
#include "text/tokenizer/vocabulary.h"

namespace kamerton {

/// BERT's tokenizer: cut the text at spaces, punctuation and ideographs, then cover each word with
/// the longest tokens that fit, from the left. Case, accents and spacing may be lost.
class WordPiece final : public Segmenter {
 public:
  /// GGUF marks the tokens that start a word with "▁", which becomes a space.
  static void unescape(std::string_view spelling, std::string& bytes);

  /// Keeps a reference to `vocabulary`. Throws FileError.
  WordPiece(const Metadata& metadata, const Vocabulary& vocabulary);

  void segment(std::string_view text, std::vector<Token>& tokens) const override;
  [[nodiscard]] SpacePrefix space_prefix() const override { return SpacePrefix::each; }
  [[nodiscard]] bool usually_adds_bos() const override { return true; }
  [[nodiscard]] std::optional<Frame> frame() const override { return frame_; }

 private:
  /// `word` starts with a space.
  void cover(std::string_view word, std::vector<Token>& tokens) const;

  const Vocabulary& vocabulary_;
  bool lowers_case_;
  bool strips_accents_;
  Token unknown_;
  Frame frame_;
};

}  // namespace kamerton
