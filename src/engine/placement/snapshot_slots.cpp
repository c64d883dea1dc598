#include "engine/placement/snapshot_slots.h"

#include <algorithm>

namespace kamerton {
namespace {

constexpr std::uint64_t most_bytes = std::uint64_t{4} << 30U;
/// A turn of a chat takes about four, and the turn before is the one that it starts from.
constexpr int slots_per_sequence = 8;
constexpr int most_slots = 64;
/// With no bus to cross, RAM serves as well. These only spare a prompt its pauses.
constexpr int cpu_slots = 4;

}  // namespace

void add_snapshot_slots(const Program& program, std::uint64_t margin, Placement& placement) {
  const std::uint64_t state_bytes = portable_state_bytes(program.ops);
  if (state_bytes == 0) {
    return;
  }
  StageLimits& limits = placement.options.limits;
  const int wanted =
      placement.uses_gpu() ? std::min(most_slots, slots_per_sequence * limits.segments) : cpu_slots;
  std::uint64_t slots = std::min<std::uint64_t>(wanted, most_bytes / state_bytes);
  for (const StagePlan& stage : placement.stages) {
    const std::uint64_t taken = stage.memory.total() + margin;
    const std::uint64_t spare = stage.free_bytes - std::min(stage.free_bytes, taken);
    if (const auto share = portable_state_bytes(program, stage.ops, placement.options_for(stage))) {
      slots = std::min(slots, spare / 2 / share);
    }
  }
  limits.states += static_cast<int>(slots);
  for (StagePlan& stage : placement.stages) {
    stage.memory = stage.device->estimate(program, stage.ops, placement.options_for(stage));
  }
}

}  // namespace kamerton
