#include "server/dialects/routes.h"
#include "service/service.h"
#include "service/speech_service.h"

namespace kamerton::server::llama {
namespace {

/// Prometheus's text format.
struct Page {
  std::string text;

  void add(std::string_view name, auto value, std::string_view help) {
    describe(name, help);
    text += fmt::format("{} {}\n", name, value);
  }

  void add_by_position(std::string_view name, std::span<const std::int64_t> values,
                       std::string_view help) {
    describe(name, help);
    for (int position = 0; const std::int64_t value : values) {
      text += fmt::format("{}{{position=\"{}\"}} {}\n", name, position++, value);
    }
  }

  void describe(std::string_view name, std::string_view help) {
    text += fmt::format("# HELP {0} {1}.\n# TYPE {0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
  }
};

/// Figures that llama.cpp also has keep its names, so that dashboards go on working.
void add_figures(Page& page, const ServiceCounters& now) {
  const auto rate = [](std::int64_t tokens, double seconds) {
    return seconds > 0 ? static_cast<double>(tokens) / seconds : 0.0;
  };
  const std::int64_t evaluated = now.prompt_tokens - now.cached_tokens;
  page.add("llamacpp:prompt_tokens_total", evaluated, "Prompt tokens evaluated");
  page.add("llamacpp:prompt_seconds_total", now.prompt_seconds,
           "Time that requests spent on prompts");
  page.add("llamacpp:prompt_tokens_seconds", rate(evaluated, now.prompt_seconds),
           "Mean prompt rate");
  page.add("llamacpp:tokens_predicted_total", now.generated_tokens, "Tokens generated");
  page.add("llamacpp:tokens_predicted_seconds_total", now.generation_seconds,
           "Time that requests spent generating");
  page.add("llamacpp:predicted_tokens_seconds", rate(now.generated_tokens, now.generation_seconds),
           "Mean generation rate of one request");
  page.add("llamacpp:n_decode_total", now.steps, "Batches run");
  page.add("llamacpp:spec_decode_num_draft_tokens_total", now.drafted_tokens, "Drafts checked");
  page.add("llamacpp:spec_decode_num_accepted_tokens_total", now.accepted_drafts,
           "Drafts accepted");
  page.add("llamacpp:spec_decode_num_drafts_total", now.drafting_steps,
           "Steps of a reply that checked drafts");
  page.add_by_position("llamacpp:spec_decode_num_accepted_tokens_per_pos_total",
                       now.accepted_by_position, "Drafts accepted, by their place in the step");
  page.add("llamacpp:requests_processing", now.running, "Requests running");
  page.add("llamacpp:requests_deferred", now.queued, "Requests queued");
  page.add("kamerton:requests_total", now.requests, "Requests finished, for any reason");
  page.add("kamerton:requests_cancelled_total", now.cancelled, "Requests whose client left");
  page.add("kamerton:requests_failed_total", now.failed, "Requests that failed while running");
  page.add("kamerton:requests_refused_total", now.refused, "Requests that found the queue full");
  page.add("kamerton:preemptions_total", now.preemptions, "Requests put back for want of pages");
  page.add("kamerton:cached_tokens_total", now.cached_tokens, "Prompt tokens found in the cache");
  page.add("kamerton:encoded_spans_total", now.encoded_spans,
           "Images, tiles and recordings that the projector has run on");
  page.add("kamerton:pages", now.pages, "Cache pages on the devices");
  page.add("kamerton:pages_free", now.free_pages, "Pages that hold nothing");
  page.add("kamerton:pages_cached", now.cached_pages, "Pages that only the prompt cache holds");
  page.add("kamerton:cache_ram_bytes", now.cache_ram_bytes, "Size of the prompt cache in RAM");
  page.add("kamerton:cache_disk_bytes", now.cache_disk_bytes, "Size of the prompt cache on disk");
}

void add_figures(Page& page, const SpeechCounters& now) {
  page.add("kamerton:recordings_total", now.requests, "Recordings finished, for any reason");
  page.add("kamerton:recordings_cancelled_total", now.cancelled, "Recordings whose client left");
  page.add("kamerton:recordings_failed_total", now.failed, "Recordings that failed");
  page.add("kamerton:recordings_unfinished", now.unfinished, "Recordings running or queued");
  page.add("kamerton:audio_seconds_total", now.audio_seconds, "Audio read");
  page.add("kamerton:transcribing_seconds_total", now.busy_seconds,
           "Time spent transcribing, summed over recordings");
}

}  // namespace

void metrics(const RawCall& call) {
  std::vector<ModelStatus> models;
  if (call.models.options().catalog) {
    models.push_back(call.models.status(call.request.parameter("model").value_or("")));
  } else {
    models = call.models.list();
  }
  Page page;
  for (const ModelStatus& model : models) {
    if (model.served && model.served->language != nullptr) {
      add_figures(page, model.served->language->service.counters());
    } else if (model.served) {
      add_figures(page, model.served->speech->service.counters());
    }
  }
  call.exchange->respond({.content_type = "text/plain; version=0.0.4", .body = page.text});
}

}  // namespace kamerton::server::llama
