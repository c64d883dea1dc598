#include "service/preparer.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "service/pair_encoder.h"
#include "service/tool_use.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tools/harmony_grammar.h"

namespace kamerton {
namespace {

constexpr float ban = -std::numeric_limits<float>::infinity();

}  // namespace

Preparer::Preparer(const Engine& engine, const Tokenizer& tokenizer,
                   std::optional<ChatTemplate> chat_template, const OpenedProjector* projector,
                   const voice::Vocoder* vocoder)
    : engine_(engine),
      tokenizer_(tokenizer),
      vocoder_(vocoder),
      encoder_(tokenizer, std::move(chat_template), projector),
      matchers_(tokenizer),
      adapter_scales_(engine.model()) {
  KAMERTON_ASSERT(tokenizer.size() == engine.model().vocabulary);
}

int Preparer::embedding_width() const {
  return engine_.model().embedding_width();
}

std::vector<PreparedJob> Preparer::prepare(const Request& request,
                                           std::vector<Listener> listeners) {
  const auto* inputs = std::get_if<EmbeddingInputs>(&request.prompt);
  const auto* ranking = std::get_if<RankingInputs>(&request.prompt);
  const EncodedPrompt prompt =
      inputs == nullptr && ranking == nullptr ? prepare_prompt(request) : EncodedPrompt();
  std::vector<PreparedJob> jobs;
  for (int index = 0; Listener & listener : listeners) {
    if (inputs != nullptr) {
      jobs.emplace_back(prepare_embeddings(*inputs, request.reply.adapters, std::move(listener)));
    } else if (ranking != nullptr) {
      jobs.emplace_back(prepare_ranking(*ranking, request.reply.adapters, std::move(listener)));
    } else {
      jobs.emplace_back(prepare_reply(request, prompt, index++, std::move(listener)));
    }
  }
  return jobs;
}

EncodedPrompt Preparer::prepare_prompt(const Request& request) const {
  if (engine_.model().embeds()) {
    refuse_task("cannot generate text");
  }
  const std::optional<SpeechOptions>& speech = request.reply.speech;
  if (speech && vocoder_ == nullptr) {
    throw UnsupportedError(
        "this model cannot speak; load LFM2.5-Audio with its vocoder- and tokenizer- files");
  }
  EncodedPrompt prompt = encoder_.encode(request.prompt, request.reply, engine_.longest_sequence());
  if (speech && speech->mode == voice::Mode::reading) {
    prompt.tokens.push_back(voice::audio_start_token);  // The model's first, whatever the text.
  }
  check_prompt(prompt.tokens, "the prompt", prompt.media.spans);
  if (request.reply.scores_prompt && !prompt.media.sources.empty()) {
    throw UnsupportedError(
        "a prompt with attachments cannot be scored; ask for the reply's scores");
  }
  return prompt;
}

ReplyJob Preparer::prepare_reply(const Request& request, const EncodedPrompt& encoded, int index,
                                 Listener listener) {
  const std::vector<Token> prompt = encoded.as_text(engine_.model());
  ReplyOptions options = request.reply;
  options.adapters = adapter_scales_.resolve(options.adapters);
  options.cache_scope.adapters = adapter_scales_.describe(options.adapters);
  if (options.sampling.seed) {
    *options.sampling.seed += index;
  }
  std::ranges::copy(encoder_.turn_ends(request.prompt), std::back_inserter(options.stops));
  const auto* chat = std::get_if<Conversation>(&request.prompt);
  const std::optional<HarmonyReader> harmony =
      chat != nullptr ? HarmonyReader::after(tokenizer_, prompt) : std::nullopt;
  const bool has_headers = harmony && harmony->part() != HarmonyReader::Part::content;
  if (has_headers && options.grammar) {
    options.grammar = in_final_message(*options.grammar);
  }
  std::optional<ToolCallParser> tools =
      prepare_tools(encoder_, tokenizer_, request.prompt, options);
  if (has_headers && options.grammar) {
    options.grammar = after_analysis(*options.grammar, harmony->part());
  }
  if (!options.parses_reply) {
    tools.reset();
    options.split_reasoning = false;
  }
  options = checked_options(std::move(options));
  const Generation::Setup setup{
      .tokenizer = tokenizer_,
      .matchers = matchers_,
      .context = engine_.longest_sequence(),
      .prompt = prompt,
      .is_chat = chat != nullptr,
      .continues_reasoning = chat != nullptr && chat->continues_reasoning(),
      .vocoder = vocoder_};
  auto generation = std::make_unique<Generation>(std::move(options), setup, std::move(tools),
                                                 std::move(listener));
  // The first mask is among the slowest, and the grammar may fail on it.
  generation->selection(encoded.tokens, {});
  return {std::move(generation), encoded};
}

EmbeddingJob Preparer::prepare_embeddings(const EmbeddingInputs& request,
                                          std::span<const AdapterScale> adapters,
                                          Listener listener) const {
  const int width = embedding_width();
  if (width == 0) {
    refuse_task("makes no embeddings", "an embedding model");
  }
  EmbeddingJob job{.dimensions = request.dimensions.value_or(width),
                   .normalize = request.normalize,
                   .adapters = adapter_scales_.resolve(adapters),
                   .listener = std::move(listener)};
  if (job.dimensions < 1 || job.dimensions > width) {
    throw ArgumentError("dimensions is {}, but this model's embeddings have 1 to {}",
                        job.dimensions, width);
  }
  if (request.inputs.empty()) {
    throw ArgumentError("there is no input; give at least one text to embed");
  }
  for (const auto& input : request.inputs) {
    const auto* text = std::get_if<MarkedText>(&input);
    std::vector<Token> tokens = text != nullptr ? tokenizer_.encode(*text, Framing::document)
                                                : std::get<std::vector<Token>>(input);
    if (request.truncate) {
      tokenizer_.truncate_document(tokens, engine_.longest_sequence());
    }
    check_prompt(tokens, fmt::format("input[{}]", job.inputs.size()));
    job.inputs.push_back({.tokens = std::move(tokens)});
  }
  return job;
}

EmbeddingJob Preparer::prepare_ranking(const RankingInputs& request,
                                       std::span<const AdapterScale> adapters,
                                       Listener listener) const {
  const std::optional<Reranker>& reranker = engine_.model().reranker;
  if (!reranker) {
    refuse_task("cannot rank documents", "a reranker");
  }
  if (request.documents.empty()) {
    throw ArgumentError("there are no documents; give at least one to rank");
  }
  const PairEncoder pairs(*reranker, tokenizer_, request.query, engine_.longest_sequence(),
                          request.truncate);
  EmbeddingJob job{.dimensions = 1,
                   .normalize = false,
                   .adapters = adapter_scales_.resolve(adapters),
                   .listener = std::move(listener)};
  for (const std::string& document : request.documents) {
    job.inputs.push_back(pairs.encode(document));
    check_prompt(job.inputs.back().tokens, fmt::format("documents[{}]", job.inputs.size() - 1));
  }
  return job;
}

void Preparer::refuse_task(std::string_view lack, std::string_view able) const {
  const Model& model = engine_.model();
  const std::string_view route = model.reranker ? "/v1/rerank" : "/v1/embeddings";
  throw UnsupportedError("this {} model {}, and {}; {}", model.family, model.purpose(), lack,
                         able.empty() ? fmt::format("ask `kamerton serve` for {}", route)
                                      : fmt::format("load {}", able));
}

void Preparer::check_prompt(std::span<const Token> tokens, std::string_view name,
                            const MediaSpans& spans) const {
  if (tokens.empty()) {
    throw ArgumentError("{} is empty; give the model some text", name);
  }
  if (const auto length = static_cast<int>(tokens.size()); length > engine_.longest_sequence()) {
    const int trained = engine_.model().trained_context;
    throw ContextOverflowError(length, engine_.longest_sequence(),
                               fmt::format("shorten {}{} (the model takes {})", name,
                                           length <= trained ? ", or raise -c" : "", trained));
  }
  engine_.check_tokens(tokens, spans);
}

ReplyOptions Preparer::checked_options(ReplyOptions options) const {
  if (options.probabilities &&
      (options.probabilities < 0 || options.probabilities > max_candidates)) {
    throw ArgumentError("the probabilities of {} tokens were asked for; ask for 0 to {}",
                        *options.probabilities, max_candidates);
  }
  KAMERTON_ASSERT(options.probabilities || !options.scores_prompt);
  options.use_cache = options.use_cache && !options.scores_prompt;
  if (options.sampling.uses(SamplerKind::infill) && (options.grammar || options.ignore_end)) {
    throw ArgumentError(
        "the infill sampler ends a reply when it sees fit, which a grammar or ignoring the end of "
        "text forbids; drop one");
  }
  if (options.speech && options.grammar) {
    throw ArgumentError("a reply that speaks cannot follow a grammar, a format or a forced tool");
  }
  if (options.ignore_end) {
    if (options.grammar) {
      throw ArgumentError("a grammar needs the end of text, which --ignore-eos bans; drop one");
    }
    for (const Token token : tokenizer_.end_tokens()) {
      options.sampling.biases.push_back({token, ban});
    }
  }
  for (const Token token : tokenizer_.suppressed_tokens()) {
    options.sampling.biases.push_back({token, ban});
  }
  const StageLimits& limits = engine_.limits();
  if (const int needed = options.sampling.max_adjustments(limits.context);
      needed > limits.adjustments) {
    throw ArgumentError(
        "penalties and biases may touch {} tokens, but the model was loaded for {}; lower "
        "--repeat-last-n, or bias fewer tokens",
        needed, limits.adjustments);
  }
  return options;
}

}  // namespace kamerton
