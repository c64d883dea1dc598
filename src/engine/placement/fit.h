#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/placement/split.h"

namespace kamerton {

/// The host, then the devices to offload to, with their free memory at one moment.
struct Machine {
  Machine(const Device& host, std::span<const Device* const> targets);

  std::vector<const Device*> devices;
  std::vector<std::uint64_t> free_bytes;
};

/// The best placement that fits, or else the one that came closest.
struct Fit {
  Split split;
  Placement placement;
  std::optional<int> overfull;  ///< A stage that its device has no room for.
};

/// Follows the options where they are set. Otherwise it offloads all that it can: it gives up the
/// token table first, then experts, and only then whole layers.
Fit find_fit(const Program& program, const Machine& machine, const EngineOptions& options,
             const Capacity& capacity);

/// The size of the matrices that a stage streams.
std::uint64_t streamed_bytes(const Program& program, const StagePlan& stage);

}  // namespace kamerton
