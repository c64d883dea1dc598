#pragma once

#include <string_view>
#include <vector>

#include "backends/offload.h"
#include "tuning/choices.h"

namespace kamerton {

/// What a stage's picks ask of the NPU. No device lists them as choices, since they take any
/// number and nothing opens the NPU unasked.
struct OffloadRequest {
  /// A number, or "auto" to leave it to the tuner.
  static constexpr const char* layers_pick = "xdna.layers";
  static constexpr const char* min_tokens_pick = "xdna.min_tokens";

  int layers = 0;          ///< From the first, as far as memory allows.
  int min_tokens = 0;      ///< 0 suits the accelerator.
  bool automatic = false;  ///< Then `layers` is none or all, as the tuner has found.
  bool racing = false;     ///< The stage is one of the tuner's samples.

  /// Throws ArgumentError.
  static OffloadRequest read(const Picks& picks);
  static bool owns(std::string_view pick);

  [[nodiscard]] bool given() const { return layers > 0 || automatic; }
  /// The smallest batch to offload.
  [[nodiscard]] int smallest_batch(const OffloadInfo& info) const;
};

Picks without_offload(const Picks& picks);

/// The picks for the stages of a race that settles "auto".
Picks for_offload_race(Picks picks);

/// What that race decides, apart from what is forced.
std::vector<Choice> offload_choices(const OffloadInfo& info, const Picks& forced);

}  // namespace kamerton
