#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace kamerton {

class Metadata;

/// The values are those of `tokenizer.ggml.token_type`.
enum class TokenKind : std::uint8_t {
  normal = 1,
  unknown = 2,       ///< Stands for text that has no token. Treated as a control token.
  control = 3,       ///< Markup: never made from the user's text, and not shown.
  user_defined = 4,  ///< Text that is always kept whole, such as "<think>".
  unused = 5,        ///< Padding.
  byte = 6,          ///< SentencePiece's fallback for one byte, spelled "<0x0A>".
};

/// Every token's kind and bytes, packed end to end, with an index from bytes to token.
class Vocabulary {
 public:
  /// Appends the bytes that a normal token's spelling in the file stands for.
  using Unescape = void (*)(std::string_view spelling, std::string& bytes);

  /// Throws FileError.
  Vocabulary(const Metadata& metadata, Unescape unescape);

  [[nodiscard]] Token size() const { return static_cast<Token>(kinds_.size()); }

  [[nodiscard]] std::string_view piece(Token token) const {
    const auto index = static_cast<std::size_t>(token);
    return {bytes_.data() + offsets_[index], offsets_[index + 1] - offsets_[index]};
  }

  [[nodiscard]] TokenKind kind(Token token) const {
    return kinds_[static_cast<std::size_t>(token)];
  }

  [[nodiscard]] bool is_added(Token token) const {
    return kind(token) == TokenKind::control || kind(token) == TokenKind::user_defined;
  }

  /// Whether the user's text must never become it. That is so of control tokens, and of markers
  /// such as "<|tool_call>", which some converters make user-defined so that replies show them.
  [[nodiscard]] bool is_markup(Token token) const;

  /// The first normal or user-defined token with these bytes, unless it is markup. Segmenters build
  /// only from these, so they cannot make markup out of text. Of two normal ones, it prefers one
  /// that is spelled with escapes, as merges are: Command-R lists its emoji as plain text too.
  [[nodiscard]] std::optional<Token> find(std::string_view bytes) const;

  /// The control tokens whose spelling is a well-known end of a turn or a text, ascending.
  [[nodiscard]] const std::vector<Token>& end_markers() const { return end_markers_; }

 private:
  /// A place in an open-addressed table. The hash spares most comparisons of bytes.
  struct Slot {
    std::uint32_t hash = 0;
    Token token = -1;
  };

  void append(std::string_view spelling, TokenKind kind, Unescape unescape,
              const Metadata& metadata);
  void build_index(std::span<const std::string_view> spellings);
  /// The slot that holds these bytes, or else the empty one that would.
  [[nodiscard]] std::size_t locate(std::string_view bytes, std::uint32_t hash) const;

  std::string bytes_;
  std::vector<std::uint32_t> offsets_;  ///< One more than there are tokens.
  std::vector<TokenKind> kinds_;
  std::vector<Slot> slots_;  ///< A power of two, at most half full.
  std::vector<Token> end_markers_;
};

/// Throws the FileError for a vocabulary whose `key` has this `fault`.
[[noreturn]] void fail_vocabulary(const Metadata& metadata, std::string_view key,
                                  std::string_view fault);

/// `tokenizer.ggml.scores`. Throws unless it has a number for each token.
std::vector<float> read_scores(const Metadata& metadata, const Vocabulary& vocabulary);

/// Throws unless `id`, read from `key`, is a token of `vocabulary`.
Token checked_token(const Metadata& metadata, std::string_view key, std::int64_t id,
                    const Vocabulary& vocabulary);

/// The tokens that `key` lists, ascending, or none if it is absent. Throws as `checked_token` does.
std::vector<Token> read_tokens(const Metadata& metadata, std::string_view key,
                               const Vocabulary& vocabulary);

/// The token that `key` names, if the key is there. Throws as `checked_token` does.
std::optional<Token> find_token(const Metadata& metadata, std::string_view key,
                                const Vocabulary& vocabulary);

}  // namespace kamerton
