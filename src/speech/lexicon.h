#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/vocabulary.h"

namespace kamerton::speech {

/// Timestamps count in steps of this.
inline constexpr int timestamp_ms = 20;

/// Whisper's vocabulary is text, then these in order. Their places follow from its size.
struct SpecialTokens {
  explicit SpecialTokens(int vocabulary);

  bool multilingual;
  Token end;
  Token start;
  Token first_language;
  Token translate;  ///< It follows the last language.
  Token transcribe;
  Token previous_text;
  Token no_speech;
  Token no_timestamps;
  Token first_timestamp;
  Token size;

  [[nodiscard]] int languages() const { return translate - first_language; }
  [[nodiscard]] bool is_text(Token token) const { return token < end; }
};

/// Whisper's tokens. It is byte-level BPE whose merges rank as the tokens that they make, so it
/// needs no list of merges, which whisper.cpp's files lack.
class Lexicon {
 public:
  /// Throws FileError.
  Lexicon(const Metadata& metadata, int vocabulary);

  [[nodiscard]] const SpecialTokens& specials() const { return specials_; }
  /// Nothing in the text becomes a special token.
  [[nodiscard]] std::vector<Token> encode(std::string_view text) const;
  /// Empty for a special token.
  [[nodiscard]] std::string_view piece(Token token) const;
  [[nodiscard]] std::string text(std::span<const Token> tokens) const;
  /// The tokens that open a remark such as "[MUSIC]", or a speaker's tag.
  [[nodiscard]] std::vector<Token> non_speech_tokens() const;

 private:
  SpecialTokens specials_;
  Vocabulary vocabulary_;
  PreTokenizer pre_tokenizer_;
};

}  // namespace kamerton::speech
