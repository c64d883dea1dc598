#include "cli/serve/speech_model.h"

#include <optional>
#include <utility>

#include "base/log.h"
#include "server/call.h"
#include "service/speech_service.h"
#include "speech/capacity.h"
#include "speech/model_file.h"

namespace kamerton::cli {
namespace {

/// A request may ask for whisper-cli's beam size, whatever the server's own is.
constexpr int least_decoders = 5;

/// Beside a language model, the flags that share layers out or shrink the cache are for that alone.
EngineOptions speech_engine_options(EngineOptions options) {
  if (options.gpu_layers != 0) {
    options.gpu_layers.reset();
  }
  options.cpu_expert_layers.reset();
  options.overrides.clear();
  options.tensor_split.clear();
  options.step_rows = 0;
  options.batch_rows = 0;
  options.stage.cache = {};
  return options;
}

speech::SpeechCapacity speech_capacity(const ServeOptions& options) {
  speech::SpeechCapacity capacity = options.speech.capacity(least_decoders);
  capacity.recordings = options.sequences;
  return capacity;
}

class SpeechModel final : public server::HostedModel {
 public:
  SpeechModel(std::string name, LocateModel locate)
      : name_(std::move(name)), locate_(std::move(locate)) {}

  Footprint shortfall(const Footprint& reclaimable) override {
    const auto [path, options] = locate_();
    const speech::ModelFile file = speech::ModelFile::open(path);
    const Capacity capacity = speech::capacity_for(file.model, speech_capacity(options));
    return find_shortfall(file.model.program, registry(),
                          speech::with_whole_windows(speech_engine_options(options.load.engine)),
                          {&capacity, 1}, reclaimable);
  }

  server::Served load(const Loading& loading) override {
    const auto [path, options] = locate_();
    const speech::TranscribeOptions defaults = options.speech.load();
    speech::Transcriber& transcriber = transcriber_.emplace(
        path, registry(), speech_engine_options(options.load.engine), speech_capacity(options));
    server::ServedSpeech& served = served_.emplace(
        server::ServedSpeech{.service = service_.emplace(transcriber, options.service.max_queued),
                             .name = name_,
                             .defaults = defaults,
                             .inference_defaults = defaults,
                             .skipped_cues = options.skipped_cues});
    transcriber.check(served.defaults);
    // OpenAI's routes detect the language unless they are told it.
    if (!options.speech.language_given) {
      served.defaults.language = "auto";
    }
    if (options.warm_up && loading.warm_up) {
      transcriber.time({.kind = speech::SpeechTest::Kind::encode});
    }
    const speech::SpeechModelInfo& info = transcriber.info();
    log::info("{} is on {}, for up to {} recordings at once", info.description, info.placement,
              info.recordings);
    return {.speech = &served};
  }

  void unload(bool /*keeps_prompts*/) override {
    served_.reset();
    service_.reset();
    transcriber_.reset();
    registry_.reset();
  }

  [[nodiscard]] Footprint footprint() const override {
    return transcriber_ ? footprint_of(transcriber_->placement()) : Footprint();
  }

 private:
  DeviceRegistry& registry() { return registry_ ? *registry_ : registry_.emplace(); }

  std::string name_;
  LocateModel locate_;
  /// Its own, because it runs on other threads than any other model.
  std::optional<DeviceRegistry> registry_;
  std::optional<speech::Transcriber> transcriber_;
  std::optional<SpeechService> service_;
  std::optional<server::ServedSpeech> served_;
};

}  // namespace

std::unique_ptr<server::HostedModel> host_speech_model(std::string name, LocateModel locate) {
  return std::make_unique<SpeechModel>(std::move(name), std::move(locate));
}

}  // namespace kamerton::cli
