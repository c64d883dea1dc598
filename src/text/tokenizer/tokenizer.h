#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "text/marked_text.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/space_stripper.h"
#include "text/tokenizer/vocabulary.h"

namespace kamerton {

class Metadata;
class Segmenter;

/// Which tokens `encode` puts around the text. Each is added only if the model asks for it and the
/// text does not already have it there.
enum class Framing {
  none,
  prompt,    ///< BOS: text that the model will continue.
  document,  ///< BOS and EOS: text that is complete.
};

/// Whether `decode` spells out control tokens.
enum class ControlTokens { hide, show };

/// Turns text into a model's tokens and back. Immutable, so any number of threads may share one.
class Tokenizer {
 public:
  static constexpr std::string_view suppressed_key = "tokenizer.ggml.suppress_tokens";

  /// Reads the `tokenizer.ggml.*` keys and keeps no reference to `metadata`. Throws FileError for
  /// a corrupt vocabulary, and UnsupportedError for an unknown tokenizer or pre-tokenizer.
  explicit Tokenizer(const Metadata& metadata);
  Tokenizer(Tokenizer&& other) noexcept;
  Tokenizer& operator=(Tokenizer&& other) noexcept;
  ~Tokenizer();

  /// A control token is recognised only where none of its bytes is the user's; marks change
  /// nothing else. The text need not be valid UTF-8.
  [[nodiscard]] std::vector<Token> encode(const MarkedText& text, Framing framing) const;

  /// Drops the end of a document's text, so that it has at most this many tokens with its frame.
  void truncate_document(std::vector<Token>& tokens, int most) const;

  /// The inverse of `encode`: joins the pieces, less the spaces that SentencePiece put in front of
  /// the text. The bytes may not be valid UTF-8 (see base/utf8.h). Throws ArgumentError for a token
  /// outside the vocabulary. To continue a text, append `piece`s instead.
  [[nodiscard]] std::string decode(std::span<const Token> tokens, ControlTokens control) const;

  /// The number of tokens.
  [[nodiscard]] Token size() const { return vocabulary_->size(); }

  /// The bytes that a token stands for, which may end inside a UTF-8 code point: a control token's
  /// spelling, and nothing for an unused one. Valid as long as the tokenizer, even a moved one.
  /// Throws ArgumentError for a token outside the vocabulary.
  [[nodiscard]] std::string_view piece(Token token) const;

  /// Whether a token is markup that a reply does not show. Throws as `piece` does.
  [[nodiscard]] bool is_control(Token token) const;

  /// The token, byte tokens aside, whose piece is `text`: "<think>", say.
  [[nodiscard]] std::optional<Token> find(std::string_view text) const;

  [[nodiscard]] std::optional<Token> bos() const { return bos_; }
  [[nodiscard]] std::optional<Token> eos() const { return eos_; }
  /// Whether the model expects BOS in front of its input.
  [[nodiscard]] bool adds_bos() const { return adds_bos_; }
  /// Whether two texts have EOS twice between them, and not once.
  [[nodiscard]] bool doubles_separator() const { return doubles_separator_; }

  /// The tokens that end generation, ascending: EOS and the model's end-of-turn markers.
  [[nodiscard]] std::span<const Token> end_tokens() const { return end_tokens_; }
  [[nodiscard]] bool ends_generation(Token token) const;
  /// Those that the file says a reply must never hold, under `suppressed_key`.
  [[nodiscard]] std::span<const Token> suppressed_tokens() const { return suppressed_tokens_; }

 private:
  [[nodiscard]] std::vector<Token> encode_unframed(const MarkedText& text) const;
  void check(Token token) const;

  std::unique_ptr<const Vocabulary> vocabulary_;
  std::unique_ptr<const Segmenter> segmenter_;
  AddedTokens added_tokens_;
  SpaceStripper stripper_;
  std::optional<Token> bos_;
  std::optional<Token> eos_;
  bool adds_bos_ = false;
  bool adds_eos_ = false;
  bool doubles_separator_ = false;
  std::vector<Token> end_tokens_;
  std::vector<Token> suppressed_tokens_;
};

}  // namespace kamerton
