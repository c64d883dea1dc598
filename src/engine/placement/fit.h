#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "engine/placement/split.h"

namespace kamerton {

/// The host, then the devices to offload to, with their free memory at one moment.
struct Machine {
  Machine(const Device& host, std::span<const Device* const> targets);

  [[nodiscard]] std::uint64_t free_on(const Device& device) const;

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
/// token table first, then experts, and only then whole layers. Experts that the host has no room
/// for stay in the file.
Fit find_fit(const Program& program, const Machine& machine, const EngineOptions& options,
             const Capacity& capacity);

/// Tries steps of `rows` and then the default, unless the options give a length.
std::optional<Fit> prefer_long_steps(
    const EngineOptions& options, int rows,
    const std::function<std::optional<Fit>(const EngineOptions&)>& attempt);

struct SlotBudget {
  std::uint64_t all = 0;  ///< For the whole stage.
  std::uint64_t slots = std::numeric_limits<std::uint64_t>::max();
};

/// Gives a stage with cached ops as many slots as the budget allows, and sets its memory. Returns
/// their share of its experts.
double fill_expert_slots(const Program& program, const Placement& placement, StagePlan& stage,
                         const SlotBudget& budget);

/// The size of the matrices that a stage streams.
std::uint64_t streamed_bytes(const Program& program, const StagePlan& stage);

}  // namespace kamerton
