#include "base/build_id.h"
#include "base/utf8.h"
#include "server/dialects/routes.h"
#include "server/reading.h"
#include "server/reply.h"
#include "service/service.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::server::llama {

void health(const Call& call) {
  call.respond(Object{{"status", "ok"}});
}

void props(const Call& call) {
  const ServedModel& model = call.model;
  const auto spell = [&](std::optional<Token> token) {
    return token ? model.tokenizer.piece(*token) : "";
  };
  const StageLimits& limits = model.engine.limits();
  call.respond(
      Object{{"default_generation_settings",
              Object{{"n_ctx", limits.context}, {"params", describe_options(model.defaults)}}},
             {"total_slots", limits.segments},
             {"model_alias", model.name},
             {"model_path", model.path},
             {"modalities", Object{{"vision", false}, {"audio", false}}},
             {"chat_template", model.chat_template},
             {"bos_token", spell(model.tokenizer.bos())},
             {"eos_token", spell(model.tokenizer.eos())},
             {"build_info", fmt::format("kamerton {}", version())}});
}

/// Figures that llama.cpp also has keep its names, so that dashboards go on working.
void metrics(const Call& call) {
  const ServiceCounters now = call.model.service.counters();
  std::string text;
  const auto add = [&](std::string_view name, auto value, std::string_view help) {
    text += fmt::format("# HELP {0} {1}.\n# TYPE {0} {2}\n{0} {3}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge", value);
  };
  const auto rate = [](std::int64_t tokens, double seconds) {
    return seconds > 0 ? static_cast<double>(tokens) / seconds : 0.0;
  };
  const std::int64_t evaluated = now.prompt_tokens - now.cached_tokens;
  add("llamacpp:prompt_tokens_total", evaluated, "Prompt tokens evaluated");
  add("llamacpp:prompt_seconds_total", now.prompt_seconds, "Time that requests spent on prompts");
  add("llamacpp:prompt_tokens_seconds", rate(evaluated, now.prompt_seconds), "Mean prompt rate");
  add("llamacpp:tokens_predicted_total", now.generated_tokens, "Tokens generated");
  add("llamacpp:tokens_predicted_seconds_total", now.generation_seconds,
      "Time that requests spent generating");
  add("llamacpp:predicted_tokens_seconds", rate(now.generated_tokens, now.generation_seconds),
      "Mean generation rate of one request");
  add("llamacpp:n_decode_total", now.steps, "Batches run");
  add("llamacpp:requests_processing", now.running, "Requests running");
  add("llamacpp:requests_deferred", now.queued, "Requests queued");
  add("kamerton:requests_total", now.requests, "Requests finished, for any reason");
  add("kamerton:requests_cancelled_total", now.cancelled, "Requests whose client left");
  add("kamerton:requests_failed_total", now.failed, "Requests that failed while running");
  add("kamerton:requests_refused_total", now.refused, "Requests that found the queue full");
  add("kamerton:preemptions_total", now.preemptions, "Requests put back for want of pages");
  add("kamerton:cached_tokens_total", now.cached_tokens, "Prompt tokens found in the cache");
  add("kamerton:pages", now.pages, "Cache pages on the devices");
  add("kamerton:pages_free", now.free_pages, "Pages that hold nothing");
  add("kamerton:pages_cached", now.cached_pages, "Pages that only the prompt cache holds");
  add("kamerton:cache_ram_bytes", now.cache_ram_bytes, "Size of the prompt cache in RAM");
  add("kamerton:cache_disk_bytes", now.cache_disk_bytes, "Size of the prompt cache on disk");
  call.exchange->respond({.content_type = "text/plain; version=0.0.4", .body = std::move(text)});
}

void tokenize(const Call& call) {
  const Field& body = call.body;
  const Tokenizer& tokenizer = call.model.tokenizer;
  const MarkedText text(body["content"].text(),
                        body["parse_special"].boolean_or(true) ? Origin::markup : Origin::user);
  const Framing framing = body["add_special"].boolean_or(false) ? Framing::document : Framing::none;
  const bool with_pieces = body["with_pieces"].boolean_or(false);
  Array tokens;
  for (const Token token : tokenizer.encode(text, framing)) {
    if (with_pieces) {
      const std::string_view piece = tokenizer.piece(token);
      const bool is_text = valid_utf8_length(piece) == piece.size();
      tokens.add(Object{{"id", token}, {"piece", is_text ? Json(piece) : byte_list(piece)}});
    } else {
      tokens.add(token);
    }
  }
  call.respond(Object{{"tokens", tokens}});
}

void detokenize(const Call& call) {
  const std::vector<Token> tokens = read_tokens(call, call.body["tokens"]);
  call.respond(Object{{"content", call.model.tokenizer.decode(tokens, ControlTokens::show)}});
}

void apply_template(const Call& call) {
  call.respond(Object{{"prompt", call.model.service.render(openai::read_chat(call)).text()}});
}

}  // namespace kamerton::server::llama
