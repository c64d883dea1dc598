#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/sampler.h"
#include "text/chat/conversation.h"
#include "text/grammar/grammar.h"
#include "text/marked_text.h"

/// What every front end sends to the service, and what it gets back.
namespace kamerton {

struct ReplyOptions {
  SamplingOptions sampling;
  std::optional<int> max_tokens;   ///< Unset: until the model stops or the context is full.
  std::vector<std::string> stops;  ///< Each ends the content, and is not part of it.
  bool ignore_end = false;         ///< Bans the tokens that end generation.
  std::optional<Grammar> grammar;  ///< Holds the content, not the reasoning before it.
  /// In a conversation, reports reasoning apart. Otherwise it stays in the content, with its tags.
  bool split_reasoning = true;
  std::optional<int> reasoning_budget;  ///< Reasoning is closed after this many tokens.
};

struct Request {
  /// A conversation goes through the chat template. Text is continued as it stands.
  std::variant<Conversation, MarkedText> prompt;
  ReplyOptions reply;
};

/// The whole prompt has been evaluated.
struct PromptDone {};

/// More of the reply: whole UTF-8 letters, valid during the call.
struct TextDelta {
  std::string_view text;
  bool reasoning = false;
};

enum class FinishReason { end_token, stop_string, max_tokens, context_full, cancelled, failed };

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;     ///< Of the prompt: found in the cache, and not evaluated.
  int generated_tokens = 0;  ///< The first comes with the prompt; each later one takes a step.
  double prompt_seconds = 0;
  double generation_seconds = 0;
};

/// A request's last event.
struct Finished {
  FinishReason reason = FinishReason::end_token;
  Usage usage;
  std::exception_ptr error;  ///< Set if the request failed.
};

using Event = std::variant<PromptDone, TextDelta, Finished>;
/// Called from within Service::step and Service::cancel, so it must not call the service.
using Listener = std::function<void(const Event&)>;

}  // namespace kamerton
