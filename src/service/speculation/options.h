#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "engine/placement.h"

namespace kamerton {

/// An automatic drafter is left out if it is damaged, or would push weights off a device.
enum class DrafterUse { off, automatic, required };

/// Which drafters there are, and how far they may guess. None of it changes a reply, but for
/// `synthetic_rates`.
struct SpeculationOptions {
  DrafterUse context = DrafterUse::automatic;  ///< Text that is already in the context.
  DrafterUse head = DrafterUse::automatic;     ///< The model's MTP head, or Gemma's assistant.
  std::filesystem::path head_file;             ///< Holds that, if the model's file does not.
  /// A smaller model with the same vocabulary, a DFlash drafter, or the head alone (-md).
  std::filesystem::path draft_file;
  bool expects_dflash = false;             ///< Any other kind of `draft_file` is an error.
  std::vector<std::string> draft_devices;  ///< As in EngineOptions. Empty means the model's.
  std::optional<int> draft_gpu_layers;

  std::optional<int> most_drafts;  ///< For one sequence in one step. Unset means what pays.
  int least_drafts = 0;            ///< A step has none rather than fewer.
  float least_probability = 0;     ///< A model stops at a guess that it thinks less likely.
  /// For benchmarks. If not empty, each step has this many drafts if it can, and draft i is
  /// accepted with probability [i] once those before it have been, whatever it is.
  std::vector<double> synthetic_rates;

  /// Whether the controller has no say in the number of drafts.
  [[nodiscard]] bool fixed_depth() const {
    return !synthetic_rates.empty() || most_drafts == least_drafts;
  }
};

}  // namespace kamerton
