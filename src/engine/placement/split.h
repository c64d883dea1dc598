#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/placement.h"

namespace kamerton {

/// One way to share a program among devices, of which number 0 is the host. Its *units* are the
/// layers and, last, the output matrix.
struct Split {
  std::vector<int> units;                  ///< How many each device takes, in turn.
  int cpu_expert_layers = 0;               ///< Layers below this leave their experts on the host.
  std::vector<int> further_expert_layers;  ///< So do these, which are in order.
  /// Those experts only lie in the host's memory, and their layers' devices cache and multiply
  /// them.
  bool caches_experts = false;
  /// Layers below this leave their matrices on the host, and only their caches on their devices.
  int cpu_matrix_layers = 0;
  bool cpu_table = false;       ///< The token table stays on the host, not with the first layer.
  std::optional<int> streamer;  ///< The device that large batches send the host's matrices to.
};

int count_units(const Program& program);

/// The stages, routes and limits of a split. It asks the devices only which ops they can run, so
/// the stages' memory is left unset.
Placement lay_out(const Program& program, std::span<const Device* const> devices,
                  const Split& split, const EngineOptions& options, const Capacity& capacity);

}  // namespace kamerton
