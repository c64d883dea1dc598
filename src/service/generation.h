#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/utf8.h"
#include "engine/sampler.h"
#include "service/matcher_pool.h"
#include "service/request.h"
#include "service/stop_matcher.h"
#include "service/token_scorer.h"
#include "service/voice/spoken_reply.h"
#include "text/chat/reasoning_splitter.h"
#include "text/tools/tool_call_parser.h"

namespace kamerton {

class Tokenizer;

/// One reply in progress: predictions in, tokens and events out. It never touches the engine.
class Generation {
 public:
  struct Setup {
    const Tokenizer& tokenizer;
    MatcherPool& matchers;
    int context = 0;
    std::span<const Token> prompt;
    bool is_chat = false;
    bool continues_reasoning = false;         ///< The prompt ends inside the reply's reasoning.
    const voice::Vocoder* vocoder = nullptr;  ///< Needed if the reply speaks.
  };

  Generation(ReplyOptions options, const Setup& setup, std::optional<ToolCallParser> tools,
             Listener listener);

  [[nodiscard]] const ReplyOptions& options() const { return options_; }
  /// The same, for a holder that may outlive the reply.
  [[nodiscard]] const auto& shared_options() const { return shared_options_; }
  /// The counts so far.
  [[nodiscard]] const Usage& usage() const { return usage_; }
  /// For each time that it gets a sequence. The first starts the prompt's clock.
  void start();
  /// Returns false, and does nothing, if it has been told before.
  bool set_cached_tokens(int count);

  /// How many of the prompt's last tokens have yet to be scored.
  [[nodiscard]] int unscored_tokens() const { return unscored_tokens_; }
  /// Reports the first of them: see TokenScorer::score_given.
  void score_prompt_token(Token token, const Prediction& prediction);

  /// What to ask for the token that follows `history` and then `pending`. Valid until `advance`.
  Selection selection(std::span<const Token> history, std::span<const Token> pending);
  /// What `selection` is likely to give once `drafts` have been taken, or nothing if the reply
  /// could not go on after them. It ends the validity of the last selection.
  std::optional<Selection> foresee(std::span<const Token> history, std::span<const Token> drafts);
  /// How many tokens may yet follow the next one. None do before the first, which must not wait.
  [[nodiscard]] int room_for_drafts() const;
  void count_drafts(int drafted, int accepted);
  /// Chooses the next token. Returns it, or why the reply is over.
  std::variant<Token, FinishReason> advance(const Prediction& prediction);
  /// Null unless a frame of speech comes next, in place of a token.
  [[nodiscard]] SpokenReply* speech_next();
  /// Reports that frame's sound, if it has spectra. Says if the reply is over.
  std::optional<FinishReason> advance(const voice::Frame& frame, std::span<const float> spectra);
  /// Parses and reports the text of the latest token, unless that has been done. The next step
  /// does not depend on it, so this can run beside that. Says if the text has ended the reply.
  std::optional<FinishReason> report_text();
  /// Reports the text still held, unless there is an error, and then the last event.
  void finish(FinishReason reason, std::exception_ptr error = nullptr);

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool reasoning() const { return splitter_ && splitter_->reasoning(); }
  /// The token with which the reply may put off its grammar and reason first.
  [[nodiscard]] std::optional<Token> opening_token() const;
  Selection for_device(const Selection& wanted);
  /// Reports what precedes the next token or frame. Says if there is to be none.
  std::optional<FinishReason> begin_output();
  Token choose(const Prediction& prediction);
  [[nodiscard]] std::optional<FinishReason> find_limit(std::string_view latest) const;
  [[nodiscard]] bool out_of_time(std::string_view latest) const;
  ReplyPiece piece_of(Token token);
  /// Passes `decoded_` on. Returns true at a stop string.
  bool report_decoded();
  bool report_pieces(const std::vector<ToolPiece>& pieces);
  bool report_content(std::string_view text);
  [[nodiscard]] bool is_tool_marker(Token token) const;
  void report(std::string_view text, bool is_reasoning) const;
  double lap_seconds();

  std::shared_ptr<const ReplyOptions> shared_options_;
  const ReplyOptions& options_;
  const Tokenizer& tokenizer_;
  MatcherPool& matchers_;
  int context_;
  Listener listener_;

  Sampler sampler_;
  std::optional<GrammarMatcher> matcher_;
  std::vector<std::uint32_t> first_mask_;
  std::optional<ReasoningSplitter> splitter_;
  std::vector<Token> budget_message_;
  std::optional<TokenScorer> scorer_;
  std::optional<SpokenReply> spoken_;
  Token first_token_;
  int unscored_tokens_;

  std::optional<ReplyPiece> unreported_;
  std::optional<FinishReason> ended_by_text_;
  Utf8Decoder decoder_;
  bool decoding_reasoning_ = false;
  std::string decoded_;
  std::optional<ToolCallParser> tools_;
  StopMatcher stops_;
  std::string released_;

  Usage usage_;
  bool knows_cached_tokens_ = false;
  bool prompt_done_ = false;
  std::optional<Clock::time_point> lap_start_;
};

}  // namespace kamerton
