#include <algorithm>
#include <cmath>
#include <set>

#include "base/utf8.h"
#include "server/chat_reading.h"
#include "server/dialects/openai_choices.h"
#include "server/dialects/routes.h"
#include "server/reading.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::server::openai {
namespace {

class TextWriter final : public ChoiceWriter {
 public:
  /// `echoes` holds, for each prompt, the text to put in front of its replies.
  TextWriter(const Call& call, bool scores, std::vector<std::string> echoes, int replies_each)
      : ChoiceWriter(call, {"cmpl-", "text_completion", "text_completion"}, scores),
        echoes_(std::move(echoes)),
        replies_each_(replies_each),
        offsets_(echoes_.size() * replies_each) {}

  std::string begin(const Reply& reply) override {
    const std::string& echo = echo_of(reply);
    return echo.empty() && reply.tokens.empty() ? "" : chunk(reply, {{"text", echo}}, true);
  }

  std::string extend(const Reply& reply, std::string_view text) override {
    return chunk(reply, {{"text", text}}, true);
  }

 private:
  [[nodiscard]] const std::string& echo_of(const Reply& reply) const {
    return echoes_[reply.index / replies_each_];
  }

  Object whole_choice(const Reply& reply) override {
    return {{"text", echo_of(reply) + reply.text_of(Part::Kind::content)}};
  }

  Object last_choice() override { return {{"text", ""}}; }

  Json scores(const Reply& reply, std::size_t first) override {
    Array pieces;
    Array values;
    Array alternatives;
    Array offsets;
    if (first == 0 && !reply.tokens.empty() && !is_scored(reply.tokens.front())) {
      offsets_[reply.index] = -unechoed_bytes(reply);
    }
    for (const ScoredToken& token : std::span(reply.tokens).subspan(first)) {
      const std::string_view piece = tokenizer().piece(token.chosen.token);
      pieces.add(piece);
      values.add(token.chosen.log_probability);
      alternatives.add(is_scored(token) ? Json(by_spelling(token.likeliest)) : Json());
      offsets.add(std::max<std::ptrdiff_t>(offsets_[reply.index], 0));
      offsets_[reply.index] += std::ssize(piece);
    }
    return Object{{"tokens", pieces},
                  {"token_logprobs", values},
                  {"top_logprobs", alternatives},
                  {"text_offset", offsets}};
  }

  /// A prompt's first token is not.
  static bool is_scored(const ScoredToken& token) {
    return !std::isnan(token.chosen.log_probability);
  }

  /// What the tokenizer has put in front of the prompt's text: BOS, or a space.
  [[nodiscard]] std::ptrdiff_t unechoed_bytes(const Reply& reply) const {
    std::ptrdiff_t bytes = 0;
    const auto scored = std::min<std::size_t>(reply.usage.prompt_tokens, reply.tokens.size());
    for (const ScoredToken& token : std::span(reply.tokens).first(scored)) {
      bytes += std::ssize(tokenizer().piece(token.chosen.token));
    }
    return bytes - std::ssize(echo_of(reply));
  }

  /// Of tokens that are spelled alike, the likeliest stands for all.
  [[nodiscard]] Object by_spelling(std::span<const TokenProbability> tokens) const {
    Object object;
    std::set<std::string> seen;
    for (const auto& [token, log_probability] : tokens) {
      if (const auto [spelling, is_new] = seen.insert(repair_utf8(tokenizer().piece(token)));
          is_new) {
        object.add(*spelling, log_probability);
      }
    }
    return object;
  }

  std::vector<std::string> echoes_;
  int replies_each_;
  std::vector<std::ptrdiff_t> offsets_;  ///< For each reply: where its next token starts, in bytes.
};

std::string text_of(const Prompt& prompt, const Tokenizer& tokenizer) {
  if (const auto* tokens = std::get_if<std::vector<Token>>(&prompt)) {
    return tokenizer.decode(*tokens, ControlTokens::show);
  }
  if (std::holds_alternative<MediaText>(prompt)) {
    throw ArgumentError("a prompt with `multimodal_data` takes no `echo` or `suffix`; drop that");
  }
  const auto* infill = std::get_if<Infill>(&prompt);
  return infill != nullptr ? infill->prefix : std::get<MarkedText>(prompt).text();
}

}  // namespace

void completions(const Call& call) {
  const Field& body = call.body;
  const Tokenizer& tokenizer = call.model.tokenizer;
  ReplyOptions options = read_options(call);
  read_format(body["response_format"], options);
  const bool echo = body["echo"].boolean_or(false);
  if (const Field scores = body["logprobs"]) {
    options.probabilities = read_alternative_count(scores);
    options.scores_prompt = echo;
  }
  if (const Field best_of = body["best_of"]; best_of && best_of.count(1) > 1) {
    best_of.reject("is not supported; use `n`");
  }

  std::vector<Prompt> prompts = read_prompts(call, body["prompt"]);
  if (const std::string suffix = body["suffix"].text_or(""); !suffix.empty()) {
    if (prompts.size() > 1) {
      body["suffix"].reject("goes with one prompt, not a list");
    }
    if (options.scores_prompt) {
      body["suffix"].reject("cannot be used with both `echo` and `logprobs`; drop one");
    }
    prompts[0] = Infill{.prefix = text_of(prompts[0], tokenizer),
                        .suffix = suffix,
                        .suffix_first = call.model.routes.suffix_first};
  }
  const Requests requests = make_requests(call, std::move(prompts), options);
  std::vector<std::string> echoes;
  echoes.reserve(requests.list.size());
  for (const Request& request : requests.list) {
    echoes.push_back(echo ? text_of(request.prompt, tokenizer) : "");
  }
  answer(call, requests,
         std::make_unique<TextWriter>(call, options.probabilities.has_value(), std::move(echoes),
                                      requests.replies_each));
}

}  // namespace kamerton::server::openai
