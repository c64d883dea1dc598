#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/error.h"
#include "engine/cache/scope.h"
#include "engine/sampling/options.h"
#include "models/model.h"
#include "program/batch.h"
#include "text/chat/conversation.h"
#include "text/grammar/grammar.h"
#include "text/marked_text.h"
#include "text/tools/tool_choice.h"
#include "voice/turns.h"

/// What every front end sends to the service, and what it gets back.
namespace kamerton {

/// A gap in a file for the model to fill. All of it stays text, whatever it spells.
struct Infill {
  struct File {
    std::string name;
    std::string text;
  };

  std::string prefix;
  std::string suffix;
  std::string middle;         ///< The start of the filling, which the reply continues.
  std::vector<File> context;  ///< Other files, least important first: dropped if they do not fit.
  bool suffix_first = false;  ///< Some models were trained with the suffix before the prefix.
};

/// Text that is continued as it stands, with an attachment in place of each `marker`.
struct MediaText {
  static constexpr std::string_view marker = "<__media__>";

  MarkedText text;
  std::vector<Attachment> attachments;  ///< At least one.
};

/// Texts or token ids to turn into one vector each.
struct EmbeddingInputs {
  std::vector<std::variant<MarkedText, std::vector<Token>>> inputs;
  std::optional<int> dimensions;  ///< Keeps this many leading elements, before normalising.
  bool normalize = true;          ///< To unit length.
  bool truncate = false;          ///< An input that is too long loses its end, and is not refused.
};

/// Documents for a reranker to score against a query. All of it stays text, whatever it spells.
struct RankingInputs {
  std::string query;
  std::vector<std::string> documents;
  bool truncate = false;  ///< A pair that is too long is cut, and not refused.
};

/// A conversation goes through the chat template. Text is continued as it stands, after BOS if the
/// model wants one. Token ids are taken exactly.
using Prompt = std::variant<Conversation, MarkedText, MediaText, std::vector<Token>, Infill,
                            EmbeddingInputs, RankingInputs>;

/// How a reply speaks. Each frame of 80 ms counts as a token, and `ignore_end` bans the end of
/// speech too.
struct SpeechOptions {
  voice::Mode mode = voice::Mode::reading;
  /// For drawing a frame's codes. Unset means what suits the mode.
  std::optional<float> temperature;
  std::optional<int> top_k;
};

struct ReplyOptions {
  SamplingOptions sampling;
  std::optional<int> max_tokens;   ///< Unset: until the model stops or the context is full.
  std::vector<std::string> stops;  ///< Each ends the content, and is not part of it.
  bool ignore_end = false;         ///< Bans the tokens that end generation.
  std::optional<Grammar> grammar;  ///< Holds the content, not the reasoning before it.
  /// In a conversation, reports reasoning apart. Otherwise it stays in the content, with its tags.
  bool split_reasoning = true;
  std::optional<int> reasoning_budget;  ///< Reasoning is closed after this many tokens.
  std::string budget_message;           ///< The reasoning then ends with this text.
  bool shows_control = false;           ///< Control tokens are text too, the last one included.
  ToolChoice tool_choice;
  bool parses_reply = true;  ///< Otherwise reasoning and tool calls stay in the content.
  /// If set, each token is reported with this many of the likeliest: 0 to `max_candidates`.
  std::optional<int> probabilities;
  /// They are the model's own, unless this asks for those that the token was drawn with: after the
  /// grammar, biases, penalties and every sampler (post_sampling_probs).
  bool post_sampling = false;
  /// With `probabilities`: the prompt's tokens are reported too, always with the model's own, and
  /// so is a token that ends the reply. The prompt cache, which keeps no scores, is then not used.
  bool scores_prompt = false;
  /// Once generation has taken this long, it stops at the next line break (t_max_predict_ms).
  std::optional<std::chrono::milliseconds> time_limit;
  /// False evaluates the whole prompt, and keeps none of it (cache_prompt).
  bool use_cache = true;
  CacheScope cache_scope;
  std::vector<AdapterScale> adapters;  ///< Empty means the service's own scales.
  /// Names the caller. When requests must queue, callers take turns.
  std::uint64_t caller = 0;
  std::optional<SpeechOptions> speech;  ///< Unset for a reply of text alone.
};

struct Request {
  Prompt prompt;
  ReplyOptions reply;  ///< Embeddings and scores use only its adapters.
};

/// A prompt that is longer than the context.
class ContextOverflowError : public ArgumentError {
 public:
  ContextOverflowError(int prompt_tokens, int context, std::string_view remedy)
      : ArgumentError("the prompt of {} tokens exceeds the available context size of {}; {}",
                      prompt_tokens, context, remedy),
        prompt_tokens_(prompt_tokens),
        context_(context) {}

  [[nodiscard]] int prompt_tokens() const { return prompt_tokens_; }
  [[nodiscard]] int context() const { return context_; }

 private:
  int prompt_tokens_;
  int context_;
};

/// The queue is full or the service is draining: the same request may succeed later.
class BusyError : public ResourceError {
  using ResourceError::ResourceError;
};

// Events. Their views are valid during the listener's call.

/// The whole prompt has been evaluated.
struct PromptDone {
  int prompt_tokens = 0;
  int cached_tokens = 0;
};

struct TokenProbability {
  Token token = 0;
  float log_probability = 0;
};

/// A generated token, before any text that it yields. Only with ReplyOptions::probabilities. With
/// `scores_prompt`, the prompt's tokens come before PromptDone, and the first has NaN for a score.
struct TokenChosen {
  TokenProbability chosen;
  std::span<const TokenProbability> likeliest;  ///< Best first.
  bool post_sampling = false;                   ///< As in ReplyOptions.
};

/// More of the reply: whole UTF-8 letters.
struct TextDelta {
  std::string_view text;
  bool reasoning = false;
};

/// More of a tool call. A call's first delta alone has its id and its whole name. Its `arguments`
/// join into a JSON object, unless the reply is cut off. Calls do not interleave.
struct ToolCallDelta {
  int index = 0;  ///< Counts the reply's calls from 0.
  std::string_view id;
  std::string_view name;
  std::string_view arguments;
};

/// More of the reply's speech, as mono samples at voice::sample_rate with full scale at 1. They run
/// 20 ms behind the frames, so the last of them may come with no codes.
struct SoundDelta {
  std::span<const float> samples;
  std::span<const Token> codes;  ///< Of the latest frame.
};

/// The vector of one of the EmbeddingInputs, or the score of one of the RankingInputs. They come in
/// order.
struct Embedded {
  int index = 0;
  std::span<const float> values;
};

enum class FinishReason {
  end_token,   ///< Also ends a request for embeddings.
  tool_calls,  ///< The model ended a reply that calls tools.
  stop_string,
  max_tokens,
  time_limit,
  context_full,
  cancelled,
  failed,
};

/// In llama.cpp's `timings`, cache_n is `cached_tokens`, prompt_n the rest of the prompt, and
/// predicted_n is `generated_tokens`.
struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;      ///< Of the prompt: found in the cache, and not evaluated.
  int generated_tokens = 0;   ///< The first comes with the prompt.
  double prompt_seconds = 0;  ///< From leaving the queue.
  double generation_seconds = 0;
  int reasoning_tokens = 0;  ///< Of those generated.
  int drafted_tokens = 0;    ///< Guesses that the model checked.
  int accepted_drafts = 0;
  int drafting_steps = 0;  ///< That checked any.
  /// How often a step's first draft was accepted, how often its second, and so on.
  std::array<int, max_decode_rows - 1> accepted_by_position{};
  int speech_frames = 0;  ///< Of those generated.
};

/// A request's last event.
struct Finished {
  FinishReason reason = FinishReason::end_token;
  Usage usage;
  std::exception_ptr error;      ///< Set if the request failed.
  std::string_view stop_string;  ///< The one that ended the reply, if any.
};

using Event =
    std::variant<PromptDone, TokenChosen, TextDelta, ToolCallDelta, SoundDelta, Embedded, Finished>;
/// Called on the engine's thread between two steps, and destroyed there after Finished. Every
/// request waits for it, so copy the event and return. It may call Service::submit and cancel.
using Listener = std::function<void(const Event&)>;

}  // namespace kamerton
