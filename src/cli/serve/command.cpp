#include <cstdlib>
#include <functional>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/models.h"
#include "cli/progress.h"
#include "cli/serve/catalog.h"
#include "cli/serve/options.h"
#include "hub/checkpoint_folder.h"
#include "server/model_pool.h"
#include "speech/transcriber.h"

namespace kamerton::cli {
namespace {

/// Each is empty if there is no such model.
struct ModelPaths {
  std::filesystem::path language;
  std::filesystem::path speech;
};

/// Refuses the flags that ask something of a model that the server lacks.
void refuse_idle_flags(const ServeOptions& options, const ModelPaths& paths, bool on_demand) {
  const auto require = [&](bool present, std::string_view what,
                           std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) {
      if (!present && options.is_given(name)) {
        throw ArgumentError("{} needs {}; add that, or leave the flag out", name, what);
      }
    }
  };
  require(on_demand || !paths.speech.empty(), "a speech model (--speech-model)",
          {"--speech-language", "--speech-beam-size", "--vad", "--vad-model"});
  require(on_demand || !paths.language.empty(), "a language model (-m)",
          {"--embeddings", "--lora", "--lora-scaled", "--mmproj", "--model-vocoder",
           "--tts-speaker-file", "--pooling", "--reranking", "--warm-prompt"});
  require(!options.source.empty(), "a repository (-hf)", {"--hf-file"});
}

ModelPaths find_models(ServeOptions& options) {
  if (!options.speech_path.empty() && !options.speech_repository.empty()) {
    throw ArgumentError("--speech-model and --speech-hf both name the speech model; give one");
  }
  ModelPaths paths{.speech = options.speech_repository.empty()
                                 ? hub::as_model_file(options.speech_path, show_progress())
                                 : options.source.pull_other(options.speech_repository)};
  if (!paths.speech.empty()) {
    require_speech_model(paths.speech);
  }
  if (options.source.empty()) {
    return paths;
  }
  const std::filesystem::path path = options.resolve_model(options.source);
  if (!speech::is_speech_model(path)) {
    paths.language = path;
    options.service.speculation = options.speculation.resolve(options.source);
  } else if (paths.speech.empty()) {
    paths.speech = path;
  } else {
    throw ArgumentError("{} is a second speech model, and a server holds one", path.string());
  }
  return paths;
}

std::vector<server::Offer> pin_models(const ServeOptions& options, const ModelPaths& paths) {
  // The speech model loads first, so that the language model is fitted into what is left.
  std::vector<server::Offer> pinned;
  if (!paths.speech.empty()) {
    pinned.push_back(pin_model(paths.speech, options, paths.language.empty()));
  }
  if (!paths.language.empty()) {
    pinned.push_back(pin_model(paths.language, options, true));
  }
  return pinned;
}

/// `catalog` is null unless models are offered on demand.
void serve(ServeOptions& options, const ModelPaths& paths, Catalog* catalog) {
  server::ModelPool::Options pooling{.most_loaded = options.on_demand.most_loaded,
                                     .autoload = options.on_demand.autoload,
                                     .most_waiting = options.service.max_queued,
                                     .patience = options.http.timeout};
  if (catalog != nullptr) {
    pooling.catalog = std::bind_front(&Catalog::list, catalog);
  } else if (paths.language.empty()) {
    options.routes.web_page = false;
  }
  server::ModelPool models(pin_models(options, paths), std::move(pooling));

  // Listening comes first, so that a taken port fails at once and /health can say "loading".
  server::Router router(options.routes);
  options.http.access.is_public = server::Router::is_public;
  options.http.handling_of = std::bind_front(&server::Router::handling_of, &router);
  options.http.is_live = std::bind_front(&server::Router::is_live, &router);
  options.http.on_drain = std::bind_front(&server::ModelPool::end_watches, &models);
  server::http::Server http(options.http, std::bind_front(&server::Router::handle, &router), [&] {
    if (!router.is_open()) {
      std::_Exit(EXIT_SUCCESS);  // Loading cannot be interrupted, and has nothing to save.
    }
    models.stop();
  });
  // The server's threads use the models, whose requests hold the server's exchanges. So the threads
  // stop first, and then the models go, even if an engine throws.
  const auto shut_down = [&models](server::http::Server* running) {
    running->stop();
    models.close();
  };
  const std::unique_ptr<server::http::Server, decltype(shut_down)> stopper(&http, shut_down);

  models.start();
  router.open(models);
  if (catalog != nullptr) {
    log::info("models on offer: {}; `kamerton list` names them, and `kamerton pull` adds more",
              models.list().size());
  }
  log::info("listening on {}", http.url());
  models.run([&] { http.drain(); });
}

}  // namespace

void serve_command(Arguments arguments) {
  ServeOptions options;
  if (!options.parse(arguments)) {
    return;
  }
  if (options.load.list_devices) {
    devices_command({});
    return;
  }
  if (options.on_demand.lists_models) {
    print_models(options.on_demand.folders, false);
    return;
  }
  const ModelPaths paths = find_models(options);
  const bool has_more =
      !options.on_demand.folders.empty() || !options.on_demand.preset_file.empty();
  const bool on_demand = options.source.empty() && (paths.speech.empty() || has_more);
  refuse_idle_flags(options, paths, on_demand);
  if (on_demand) {
    Catalog catalog(arguments, options);
    serve(options, paths, &catalog);
    return;
  }
  for (const std::string_view flag :
       {"--models-dir", "--models-preset", "--models-max", "--models-autoload"}) {
    if (options.is_given(flag)) {
      log::warning("{} has no effect, since a model is named; leave that out to serve many", flag);
    }
  }
  if (paths.language.empty()) {
    log::info("there is no language model, so flags for sampling, chat and context have no effect");
  }
  serve(options, paths, nullptr);
}

void whisper_server_command(Arguments arguments) {
  ServeOptions options;
  if (!options.parse_whisper(arguments)) {
    return;
  }
  if (options.load.list_devices) {
    devices_command({});
    return;
  }
  const std::filesystem::path path = options.source.resolve();
  require_speech_model(path);
  serve(options, {.speech = path}, nullptr);
}

}  // namespace kamerton::cli
