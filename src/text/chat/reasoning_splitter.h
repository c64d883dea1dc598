#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/token.h"
#include "text/chat/harmony.h"

namespace kamerton {

class Tokenizer;

/// The tokens that a model puts around its reasoning.
struct ReasoningMarkers {
  Token open = 0;
  Token close = 0;
  std::string_view label;  ///< Text that follows `open`, and is no part of the reasoning.
};

/// Nothing if the vocabulary has no pair that we know.
std::optional<ReasoningMarkers> find_reasoning_markers(const Tokenizer& tokenizer);

/// What one token adds to a reply. The bytes may end inside a UTF-8 code point, and are valid until
/// the next call.
struct ReplyPiece {
  std::string_view bytes;
  bool reasoning = false;
};

/// Parts a reply's reasoning from its content as tokens arrive. It switches on token ids, so a
/// model that spells out "</think>" in ordinary tokens goes on reasoning. Only a reply's start can
/// open reasoning. The markers, the white space around them and control tokens yield no bytes.
/// A reply in the Harmony format goes by its headers instead. A model with no such tokens, whose
/// prompt ends by spelling out "<think>", reasons until it spells out "</think>".
class ReasoningSplitter {
 public:
  /// `prompt` tells whether the template has just opened the reasoning, and `continues_reasoning`
  /// whether it ends further inside it. Keeps a reference to `tokenizer`.
  ReasoningSplitter(const Tokenizer& tokenizer, std::span<const Token> prompt,
                    bool continues_reasoning = false);

  ReplyPiece push(Token token);

  /// Ends any reasoning, for a model that goes on to a tool call without closing it.
  void close() { enter(Phase::content); }

  /// See HarmonyReader.
  void show_calls(bool shows);
  [[nodiscard]] bool reads_headers() const { return harmony_.has_value(); }

  [[nodiscard]] bool reasoning() const { return phase_ == Phase::reasoning; }
  /// How a reply that is left whole marks the latest start or end of reasoning.
  [[nodiscard]] std::string_view latest_tag() const;

  /// The token that would open reasoning now. Nothing once the reply is past its start.
  [[nodiscard]] std::optional<Token> opening_token() const {
    return phase_ == Phase::start ? open_ : std::nullopt;
  }

  /// The token that ends reasoning, to force when a budget is spent. Where that takes several, it
  /// is the next of them. Nothing if the model has none.
  [[nodiscard]] std::optional<Token> closing_token() const;

 private:
  enum class Phase { start, reasoning, content };

  void enter(Phase phase);
  void follow_prompt(std::span<const Token> prompt);
  ReplyPiece push_spelled(std::string_view bytes);
  std::string_view skip_space_after_marker(std::string_view bytes);
  std::string_view skip_label(std::string_view bytes);

  const Tokenizer* tokenizer_;
  std::optional<Token> open_;
  std::optional<Token> close_;
  std::optional<HarmonyReader> harmony_;
  std::string_view label_;  ///< What has yet to come of it.
  Phase phase_ = Phase::content;
  bool spelled_ = false;
  Token latest_ = 0;
  bool after_marker_ = false;
  /// White space that is dropped if a marker follows, and any start of a spelled-out one.
  std::string held_;
  std::string released_;
};

}  // namespace kamerton
