#pragma once

#include <chrono>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/utf8.h"
#include "engine/sampler.h"
#include "service/request.h"
#include "service/stop_matcher.h"
#include "text/chat/reasoning_splitter.h"
#include "text/grammar/matcher.h"

namespace kamerton {

class Tokenizer;

/// One reply in progress: predictions in, tokens and events out. It never touches the engine.
class Generation {
 public:
  struct Setup {
    const Tokenizer& tokenizer;
    const TokenTrie* trie = nullptr;  ///< Needed for a grammar.
    int context = 0;
    std::span<const Token> prompt;
    int cached_tokens = 0;
    bool is_chat = false;
  };

  Generation(ReplyOptions options, const Setup& setup, Listener listener);

  /// What to ask for the token that follows `history` and then `pending`. Valid until `advance`.
  Selection selection(std::span<const Token> history, std::span<const Token> pending);
  /// Chooses the next token and reports its text. Returns the token, or why the reply is over.
  std::variant<Token, FinishReason> advance(const Prediction& prediction);
  /// Reports the text still held, unless there is an error, and then the last event.
  void finish(FinishReason reason, std::exception_ptr error = nullptr);

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool reasoning() const { return splitter_ && splitter_->reasoning(); }
  /// The token with which the reply may put off its grammar and reason first.
  [[nodiscard]] std::optional<Token> opening_token() const;
  Token choose(const Prediction& prediction);
  ReplyPiece piece_of(Token token);
  /// Passes `letters_` on. Returns true at a stop string.
  bool report_letters();
  void report(std::string_view text, bool is_reasoning) const;
  double lap_seconds();

  ReplyOptions options_;
  const Tokenizer& tokenizer_;
  int context_;
  Listener listener_;

  Sampler sampler_;
  std::optional<GrammarMatcher> matcher_;
  std::vector<std::uint32_t> first_mask_;
  std::optional<ReasoningSplitter> splitter_;
  int reasoning_tokens_ = 0;

  Utf8Decoder decoder_;
  bool decoding_reasoning_ = false;
  std::string letters_;
  StopMatcher stops_;
  std::string released_;

  Usage usage_;
  bool prompt_done_ = false;
  Clock::time_point lap_start_ = Clock::now();
};

}  // namespace kamerton
