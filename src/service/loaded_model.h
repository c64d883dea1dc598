#pragma once

#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "service/footprint.h"
#include "service/media/loaded_projector.h"
#include "service/opened_model.h"
#include "service/service.h"
#include "service/speculation/draft_files.h"
#include "service/voice/speaker.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {

struct LoadOptions {
  EngineOptions engine;
  int context = 0;  ///< Tokens, for one sequence and for all of them together.
  /// If set, a context that does not fit is halved, for as long as that leaves this much.
  std::optional<int> least_context;
  int sequences = 1;
  ReplyOptions usual_reply;     ///< There is room for its penalties and biases.
  int extra_adjustments = 0;    ///< And for this many more that a request may bring.
  bool caches_prompts = false;  ///< See Capacity.
  bool scores_prompts = false;  ///< Likewise.
  /// Called on another thread.
  std::function<std::optional<ChatTemplate>(const Metadata&, const Tokenizer&)> load_template =
      ChatTemplate::from_model;
  ServiceOptions service;
  /// An `mmproj` file, for images or sound. Empty for none.
  std::filesystem::path projector_file;
  ProjectorOptions projector;
  /// Where its tower runs. Empty means where the model does.
  std::vector<std::string> projector_devices;
  VoiceFiles voice;  ///< They run where the model does.
};

/// A text model on its devices, with everything that answers requests to it. `run`, the
/// server and the C API all load one this way.
///
/// Either call `start`, or step its service from one thread of your own.
class LoadedModel {
 public:
  /// Places, tunes and loads the model and its drafters, and meanwhile builds its tokenizer and
  /// template.
  LoadedModel(OpenedModel opened, const LoadOptions& options, DeviceRegistry registry = {});
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;
  /// If it has been started, this finishes the requests that it has accepted.
  ~LoadedModel();

  /// What `find_shortfall` says of loading a model so.
  static Footprint shortfall(const OpenedModel& opened, DeviceRegistry& registry,
                             const LoadOptions& options, const Footprint& reclaimable);

  [[nodiscard]] const std::filesystem::path& path() const { return opened_.path; }
  [[nodiscard]] const Metadata& metadata() const { return opened_.file.metadata(); }
  [[nodiscard]] const Model& model() const { return engine_.model(); }
  [[nodiscard]] const Tokenizer& tokenizer() const { return text_.tokenizer; }
  [[nodiscard]] const std::optional<ChatTemplate>& chat_template() const {
    return text_.chat_template;
  }
  /// What it holds of each device's memory, its projector and vocoder included.
  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] Engine& engine() { return engine_; }
  [[nodiscard]] Service& service() { return service_; }
  [[nodiscard]] const Service& service() const { return service_; }

  /// Runs the service on a thread of its own, which calls any `on_failure` if a device fails.
  void start(std::function<void(std::exception_ptr)> on_failure = {});
  /// Returns once that has been drained, or throws what stopped it.
  void join() { running_.get(); }

 private:
  struct TextParts {
    TextParts(const Metadata& metadata, const LoadOptions& options)
        : tokenizer(metadata), chat_template(options.load_template(metadata, tokenizer)) {}

    Tokenizer tokenizer;
    std::optional<ChatTemplate> chat_template;
  };

  /// The model's devices, from the main one on.
  [[nodiscard]] std::vector<const Device*> devices_beside_model(const EngineOptions& options) const;
  // Its other parts are loaded first, and the model is fitted into what is left.
  std::unique_ptr<Speaker> load_speaker(const LoadOptions& options);
  std::unique_ptr<LoadedProjector> load_projector(const LoadOptions& options);
  std::unique_ptr<Engine> load_draft_model(const LoadOptions& options);
  Engine load_model(const LoadOptions& options);

  OpenedModel opened_;
  DraftNetworks drafters_;
  std::future<TextParts> building_text_;
  DeviceRegistry registry_;
  std::vector<const Device*> targets_;  ///< What the model may offload to.
  std::unique_ptr<LoadedProjector> projector_;
  std::unique_ptr<Speaker> speaker_;
  std::unique_ptr<Engine> draft_engine_;
  Engine engine_;
  TextParts text_;
  Service service_;
  std::future<void> running_;
};

}  // namespace kamerton
