#include "api/model.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "base/build_id.h"
#include "base/environment.h"
#include "base/log.h"
#include "service/adapter_scales.h"
#include "service/model_defaults.h"

namespace kamerton::api {
namespace {

constexpr int usual_context = 8192;

/// Of fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

kamerton_status report(kamerton_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

void set_projector(const kamerton_projector& projector, LoadOptions& options) {
  constexpr int most_tokens = 1 << 16;
  const int most = projector.max_image_tokens == 0 ? most_tokens : projector.max_image_tokens;
  if (projector.min_image_tokens < 0 || projector.min_image_tokens > most || most > most_tokens) {
    throw ArgumentError("`min_image_tokens` and `max_image_tokens` must rise from 0 to at most {}",
                        most_tokens);
  }
  options.projector_file = require(projector.path, "the projector's path");
  options.projector = {projector.min_image_tokens, projector.max_image_tokens};
  if (projector.device != nullptr) {
    options.projector_devices = {projector.device};
  }
}

void load_text_model(const char* path, const EngineOptions& engine, int context,
                     const std::vector<AdapterFile>& adapters, const kamerton_projector* projector,
                     kamerton_model& model) {
  OpenedModel opened(path);
  opened.attach_adapters(adapters);
  model.sampling = sampling_defaults(opened.file.metadata());
  LoadOptions options{
      .engine = engine,
      .context = context > 0 ? context : std::min(usual_context, opened.model.trained_context),
      .usual_reply = {.sampling = model.sampling},
      .caches_prompts = true};
  if (projector != nullptr) {
    set_projector(*projector, options);
  }
  model.text.emplace(std::move(opened), options);
}

}  // namespace

kamerton_status report_exception() noexcept {
  try {
    throw;
  } catch (const ArgumentError& error) {
    return report(KAMERTON_ERROR_ARGUMENT, error.what());
  } catch (const FileError& error) {
    return report(KAMERTON_ERROR_FILE, error.what());
  } catch (const UnsupportedError& error) {
    return report(KAMERTON_ERROR_UNSUPPORTED, error.what());
  } catch (const ResourceError& error) {
    return report(KAMERTON_ERROR_RESOURCE, error.what());
  } catch (const std::bad_alloc&) {
    return report(KAMERTON_ERROR_RESOURCE, "out of memory");
  } catch (const DeviceError& error) {
    return report(KAMERTON_ERROR_DEVICE, error.what());
  } catch (const std::exception& error) {
    return report(KAMERTON_ERROR_INTERNAL, error.what());
  } catch (...) {
    return report(KAMERTON_ERROR_INTERNAL, "a callback threw an exception");
  }
}

void acquire(kamerton_model* model, kamerton_model_kind kind) {
  constexpr std::array names{"", "a text", "an embedding", "a speech", "a reranking"};
  if (const kamerton_model_kind own = kamerton_kind(require(model, "model")); own != kind) {
    throw ArgumentError("the call needs {} model, but this is {} model", names[kind], names[own]);
  }
  auto idle = kamerton_model::State::idle;
  if (!model->state.compare_exchange_strong(idle, kamerton_model::State::running)) {
    throw ArgumentError("the model is running another call; wait for it, or load a second model");
  }
}

}  // namespace kamerton::api

using namespace kamerton;

const char* kamerton_version() {
  return version();
}

const char* kamerton_last_error() {
  return api::last_error.data();
}

kamerton_status kamerton_set_log_level(kamerton_log_level level) {
  return api::guard([&] {
    if (static_cast<unsigned>(level) > KAMERTON_LOG_OFF) {
      throw ArgumentError("there is no log level {}", static_cast<int>(level));
    }
    log::set_level(static_cast<log::Level>(level));
  });
}

kamerton_status kamerton_load(const char* path, const kamerton_load_options* options,
                              kamerton_model** model) {
  return kamerton_load_with_adapters(path, options, nullptr, 0, model);
}

kamerton_status kamerton_load_with_adapters(const char* path, const kamerton_load_options* options,
                                            const kamerton_adapter* adapters, size_t count,
                                            kamerton_model** model) {
  return kamerton_load_with_projector(path, options, nullptr, adapters, count, model);
}

kamerton_status kamerton_load_with_projector(const char* path, const kamerton_load_options* options,
                                             const kamerton_projector* projector,
                                             const kamerton_adapter* adapters, size_t count,
                                             kamerton_model** model) {
  return api::guard([&] {
    *api::require(model, "model") = nullptr;
    const kamerton_load_options chosen = options != nullptr ? *options : kamerton_load_options{};
    constexpr int most_threads = 1024;
    constexpr int longest_context = 1 << 24;
    if (chosen.threads < 0 || chosen.threads > most_threads || chosen.context < 0 ||
        chosen.context > longest_context) {
      throw ArgumentError("`threads` must be from 0 to {}, and `context` from 0 to {}",
                          most_threads, longest_context);
    }
    EngineOptions engine{.tune =
                             !chosen.no_tune && environment_variable("KAMERTON_NO_TUNE") != "1"};
    engine.stage.threads.decode = chosen.threads;
    if (chosen.device != nullptr) {
      engine.devices = {chosen.device};
    }
    std::vector<AdapterFile> files;
    for (std::size_t index = 0; index < count; ++index) {
      const kamerton_adapter& adapter = api::require(adapters, "adapters")[index];
      files.push_back({api::require(adapter.path, "an adapter's path"), adapter.scale});
    }
    auto loaded = std::make_unique<kamerton_model>();
    if (speech::is_speech_model(api::require(path, "path"))) {
      if (count > 0) {
        throw UnsupportedError("a speech model takes no adapters; merge them into it");
      }
      if (projector != nullptr) {
        throw UnsupportedError("a speech model takes no projector; pass null");
      }
      loaded->speech.emplace(path, loaded->speech_registry, engine);
    } else {
      api::load_text_model(path, engine, chosen.context, files, projector, *loaded);
    }
    *model = loaded.release();
  });
}

kamerton_status kamerton_set_adapter_scale(kamerton_model* model, size_t index, float scale) {
  return api::run(model, kamerton_kind(model), [&] {
    const std::size_t count = model->text ? model->text->model().adapters.size() : 0;
    if (index >= count) {
      throw ArgumentError("`index` is {}, but the model has {} adapters", index, count);
    }
    AdapterScales& defaults = model->text->service().adapter_scales();
    std::vector<AdapterScale> scales = defaults.get();
    scales[index].scale = scale;
    defaults.set(scales);
  });
}

void kamerton_free(kamerton_model* model) {
  delete model;
}

kamerton_model_kind kamerton_kind(const kamerton_model* model) {
  if (model == nullptr) {
    return KAMERTON_MODEL_NONE;
  }
  if (model->speech) {
    return KAMERTON_MODEL_SPEECH;
  }
  if (model->text->model().reranker) {
    return KAMERTON_MODEL_RERANKER;
  }
  return model->text->model().embeds() ? KAMERTON_MODEL_EMBEDDING : KAMERTON_MODEL_TEXT;
}

void kamerton_cancel(kamerton_model* model) {
  auto running = kamerton_model::State::running;
  if (model != nullptr) {
    model->state.compare_exchange_strong(running, kamerton_model::State::cancelled);
  }
}
