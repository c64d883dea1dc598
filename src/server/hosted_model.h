#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "hub/local_models.h"
#include "hub/model_summary.h"
#include "service/footprint.h"

namespace kamerton::server {

struct ServedModel;
struct ServedSpeech;

/// A loaded model, which is one or the other.
struct Served {
  const ServedModel* language = nullptr;
  const ServedSpeech* speech = nullptr;
};

/// A model that can be loaded and unloaded any number of times. One thread uses it.
class HostedModel {
 public:
  struct Loading {
    bool warm_up = true;  ///< False when a request is waiting: that does the same work.
    /// Called on any thread if the loaded model stops working.
    std::function<void(std::exception_ptr)> on_failure;
  };

  virtual ~HostedModel() = default;

  /// Opens and checks its file, and answers as `find_shortfall` does. It allocates little.
  virtual Footprint shortfall(const Footprint& reclaimable) = 0;
  virtual Served load(const Loading& loading) = 0;
  /// Undoes both, even after they have thrown. Its prompt cache stays in RAM if `keeps_prompts`,
  /// and is otherwise dropped from there. It does not throw.
  virtual void unload(bool keeps_prompts) = 0;
  /// Of the loaded model, or else of the prompts that it has kept.
  [[nodiscard]] virtual Footprint footprint() const = 0;
};

using IdleTime = std::chrono::duration<double>;

/// A model that the server offers.
struct Offer {
  hub::LocalModel model;
  hub::ModelSummary summary;
  hub::ProjectorSummary projector;  ///< Of the one that it would be loaded with.
  bool has_voice = false;           ///< It would be loaded with a vocoder.
  std::vector<std::string> tags;
  std::string settings;  ///< Differs between any two presets that would load it differently.
  bool loads_at_start = false;
  std::optional<IdleTime> keep_alive;  ///< It is unloaded once it has been idle for this long.
  std::function<std::unique_ptr<HostedModel>()> host;  ///< Quick, and does not throw.

  /// One that the command line names is loaded before the server is ready, answers to any name, and
  /// is never evicted.
  [[nodiscard]] bool is_pinned() const { return model.source == hub::Source::flag; }
  /// Whether a model that was loaded for one would do for the other.
  [[nodiscard]] bool loads_like(const Offer& other) const {
    const auto essence = [](const Offer& offer) {
      return std::tie(offer.model.path, offer.model.bytes, offer.model.modified,
                      offer.model.projector, offer.model.modelfile.adapters, offer.summary.kind,
                      offer.settings);
    };
    return essence(*this) == essence(other);
  }
  [[nodiscard]] bool is_speech() const { return summary.kind == hub::ModelKind::speech; }
};

}  // namespace kamerton::server
