#include "server/reply.h"

#include <algorithm>
#include <cmath>

#include "text/tokenizer/tokenizer.h"

namespace kamerton::server {

std::string Reply::text_of(Part::Kind kind) const {
  std::string text;
  for (const Part& part : parts) {
    if (part.kind == kind) {
      text += part.text;
    }
  }
  return text;
}

bool Reply::cut_off() const {
  return reason == FinishReason::max_tokens || reason == FinishReason::time_limit ||
         reason == FinishReason::context_full;
}

Usage total_usage(Replies replies) {
  Usage total;
  for (const Reply& reply : replies) {
    const Usage& usage = reply.usage;
    total.prompt_tokens += usage.prompt_tokens;
    total.cached_tokens += usage.cached_tokens;
    total.drafted_tokens += usage.drafted_tokens;
    total.accepted_drafts += usage.accepted_drafts;
    total.generated_tokens += usage.generated_tokens;
    total.reasoning_tokens += usage.reasoning_tokens;
    total.speech_frames += usage.speech_frames;
    total.prompt_seconds = std::max(total.prompt_seconds, usage.prompt_seconds);
    total.generation_seconds = std::max(total.generation_seconds, usage.generation_seconds);
  }
  return total;
}

Json timings(const Usage& usage) {
  constexpr double milliseconds = 1000;
  const auto ratio = [](double amount, double per) { return per > 0 ? amount / per : 0.0; };
  const int evaluated = usage.prompt_tokens - usage.cached_tokens;
  const int steps = std::max(usage.generated_tokens - 1, 0);
  Object figures{{"cache_n", usage.cached_tokens},
                 {"prompt_n", evaluated},
                 {"prompt_ms", usage.prompt_seconds * milliseconds},
                 {"prompt_per_token_ms", ratio(usage.prompt_seconds * milliseconds, evaluated)},
                 {"prompt_per_second", ratio(evaluated, usage.prompt_seconds)},
                 {"predicted_n", usage.generated_tokens},
                 {"predicted_ms", usage.generation_seconds * milliseconds},
                 {"predicted_per_token_ms", ratio(usage.generation_seconds * milliseconds, steps)},
                 {"predicted_per_second", ratio(steps, usage.generation_seconds)}};
  if (usage.drafted_tokens > 0) {
    figures.add("draft_n", usage.drafted_tokens);
    figures.add("draft_n_accepted", usage.accepted_drafts);
  }
  return figures;
}

Json scored_tokens(std::span<const ScoredToken> tokens, const Tokenizer& tokenizer) {
  const auto describe = [&](const TokenProbability& score, bool post_sampling) {
    constexpr float impossible = -9999;  // OpenAI's stand-in, since JSON has no infinity.
    const std::string_view piece = tokenizer.piece(score.token);
    return Object{{"id", score.token},
                  {"token", piece},
                  {"bytes", byte_list(piece)},
                  post_sampling
                      ? Object::Member("prob", std::exp(score.log_probability))
                      : Object::Member("logprob", std::max(score.log_probability, impossible))};
  };
  Array list;
  for (const auto& [chosen, likeliest, post_sampling] : tokens) {
    Array alternatives;
    for (const TokenProbability& alternative : likeliest) {
      alternatives.add(describe(alternative, post_sampling));
    }
    list.add(describe(chosen, post_sampling)
                 .add(post_sampling ? "top_probs" : "top_logprobs", alternatives));
  }
  return list;
}

Json byte_list(std::string_view bytes) {
  Array list;
  for (const char byte : bytes) {
    list.add(static_cast<unsigned char>(byte));
  }
  return list;
}

}  // namespace kamerton::server
