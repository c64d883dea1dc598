#include "cli/serve/language_model.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "cli/text_input.h"
#include "engine/cache/parked_cache.h"
#include "server/dialects/routes.h"
#include "service/adapter_scales.h"
#include "service/loaded_model.h"

namespace kamerton::cli {
namespace {

/// A coding agent's instructions alone can take 20,000 tokens.
constexpr int default_server_context = 32768;
constexpr int least_default_context = 4096;
/// Room for the penalties and biases that one request brings.
constexpr int request_adjustments = 4096;

LoadOptions load_options(const ServeOptions& options, const Model& model) {
  LoadOptions load{.engine = options.load.engine,
                   .sequences = options.sequences,
                   .usual_reply = options.reply,
                   .extra_adjustments = request_adjustments,
                   .caches_prompts = true,
                   .scores_prompts = true,
                   .load_template = std::bind_front(&ServeOptions::load_template, &options),
                   .service = options.service};
  if (options.context) {
    warn_if_untrained(*options.context, model.trained_context, options.load);
    load.context = options.context == 0 ? model.trained_context : *options.context;
  } else {
    load.context = std::min(default_server_context, model.trained_context);
    load.least_context = least_default_context;
  }
  return load;
}

/// A file that holds a JSON object is a request's body. Any other holds a system prompt, or the
/// start of a raw prompt if the model has no template.
Prompt read_warm_prompt(const std::string& path, const server::ServedModel& model) {
  using server::Object;
  const std::string text = read_prompt(path);
  const server::Array messages{Object{{"role", "system"}, {"content", text}},
                               Object{{"role", "user"}, {"content", ""}}};
  const std::size_t start = text.find_first_not_of(" \t\n");
  const bool is_request = start != std::string::npos && text[start] == '{';
  if (!is_request && model.chat_template.empty()) {
    return MarkedText(text, Origin::markup);
  }
  const std::string body = is_request ? text : Object{{"messages", messages}}.text();
  const server::Call call{model, server::Field::parse(body)};
  return call.body["system"] ? server::anthropic::read_conversation(call)
                             : server::openai::read_chat(call);
}

void warm_prompts(const ServeOptions& options, const server::ServedModel& model) {
  for (const std::string& path : options.warm_prompt_files) {
    try {
      const Usage usage = model.service.warm_prompt(read_warm_prompt(path, model));
      log::info("the {} tokens of {} are cached", usage.prompt_tokens, path);
    } catch (const ArgumentError& error) {
      throw ArgumentError("--warm-prompt {}: {}", path, error.what());
    }
  }
}

class LanguageModel final : public server::HostedModel {
 public:
  LanguageModel(std::string name, LocateModel locate)
      : name_(std::move(name)), locate_(std::move(locate)) {}

  Footprint shortfall(const Footprint& reclaimable) override {
    Candidate& model = open();
    Footprint missing =
        LoadedModel::shortfall(model.opened, model.registry, model.loading, reclaimable);
    // Nothing is evicted for a model that would then fail. Later loads skip this, to be quick.
    if (!text_is_sound_) {
      const Metadata& metadata = model.opened.file.metadata();
      std::ignore = model.options.load_template(metadata, Tokenizer(metadata));
      text_is_sound_ = true;
    }
    return missing;
  }

  server::Served load(const Loading& loading) override {
    Candidate& model = open();
    const ServeOptions& options = model.options;
    LoadedModel& loaded =
        loaded_.emplace(std::move(model.opened), model.loading, std::move(model.registry));
    text_is_sound_ = true;
    const std::optional<ChatTemplate>& chat = loaded.chat_template();
    const server::ServedModel& served =
        served_.emplace(server::ServedModel{.service = loaded.service(),
                                            .tokenizer = loaded.tokenizer(),
                                            .engine = loaded.engine(),
                                            .name = name_,
                                            .path = loaded.path().string(),
                                            .chat_template = chat ? chat->source() : "",
                                            .defaults = options.reply,
                                            .template_arguments = options.template_arguments,
                                            .routes = options.route_defaults});
    if (options.warm_up && loading.warm_up) {
      served.service.warm_up();
    }
    if (adapter_scales_.size() == loaded.model().adapters.size()) {
      served.service.adapter_scales().set(adapter_scales_);
    }
    served.service.unpark_cache(std::exchange(parked_, {}));
    warm_prompts(options, served);
    log::info("{} is on {}, with a context of {} for up to {} requests at once",
              describe_model(loaded.model(), loaded.metadata()),
              served.engine.placement().describe(loaded.model().program),
              served.engine.limits().context, options.sequences);
    loaded.start(loading.on_failure);
    is_running_ = true;
    return {.language = &served};
  }

  void unload(bool keeps_prompts) override {
    if (!keeps_prompts) {
      parked_ = {};
    }
    if (std::exchange(is_running_, false) && keeps_prompts) {
      park();
    }
    if (served_) {
      adapter_scales_ = served_->service.adapter_scales().get();
    }
    served_.reset();
    loaded_.reset();
    candidate_.reset();
  }

  [[nodiscard]] Footprint footprint() const override {
    if (served_) {
      return loaded_->footprint();
    }
    return parked_.bytes > 0 ? Footprint{{host_memory, parked_.bytes}} : Footprint();
  }

 private:
  /// The model from the opening of its file on. Loading takes `opened` and `registry`.
  struct Candidate {
    explicit Candidate(LocatedModel located)
        : options(std::move(located.options)),
          opened(options.load.open_model(located.path, options.service.pooling.has_value())) {
      if (options.reranking && !opened.model.reranker) {
        throw ArgumentError(
            "{} is not a reranker: it lacks cls.output.weight; use a reranker, or leave out "
            "--reranking and --pooling rank",
            located.path.string());
      }
      if (options.service.pooling && opened.model.reranker) {
        log::warning("--pooling has no effect: a reranker pools as it was trained to");
      }
      if (options.embeddings && !opened.model.embeds()) {
        throw ArgumentError(
            "{} is not an embedding model by its own keys; say how it pools, as with --pooling "
            "last, or leave out --embeddings",
            located.path.string());
      }
      options.settle_sampling(opened.file.metadata());
      loading = load_options(options, opened.model);
      options.projector.apply(opened, loading);
      loading.voice = options.voice.files_for(opened.path, opened.model.embeds());
    }

    ServeOptions options;
    OpenedModel opened;
    LoadOptions loading;  ///< It refers to `options`.
    DeviceRegistry registry;
  };

  Candidate& open() {
    if (!candidate_) {
      candidate_ = std::make_unique<Candidate>(locate_());
    }
    return *candidate_;
  }

  void park() {
    try {
      loaded_->service().drain();
      loaded_->join();
      parked_ = loaded_->service().park_cache();
    } catch (const std::exception& error) {
      log::warning("the prompts of {} are not kept: {}", name_, error.what());
    }
  }

  std::string name_;
  LocateModel locate_;
  bool text_is_sound_ = false;
  std::unique_ptr<Candidate> candidate_;
  std::optional<LoadedModel> loaded_;
  std::optional<server::ServedModel> served_;
  bool is_running_ = false;
  ParkedCache parked_;
  std::vector<AdapterScale> adapter_scales_;  ///< As they were when it was last unloaded.
};

}  // namespace

std::unique_ptr<server::HostedModel> host_language_model(std::string name, LocateModel locate) {
  return std::make_unique<LanguageModel>(std::move(name), std::move(locate));
}

}  // namespace kamerton::cli
