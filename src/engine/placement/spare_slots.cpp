#include "engine/placement/spare_slots.h"

#include <algorithm>
#include <utility>

#include "engine/cache_contents.h"

namespace kamerton {
namespace {

constexpr std::uint64_t most_snapshot_bytes = std::uint64_t{4} << 30U;
constexpr std::uint64_t most_window_bytes = std::uint64_t{768} << 20U;
/// A turn of a chat takes about four, and the turn before is the one that it starts from.
constexpr int snapshots_per_sequence = 8;
constexpr int most_snapshots = 64;
/// With no bus to cross, RAM serves as well. These only spare a prompt its pauses.
constexpr int cpu_snapshots = 4;
constexpr std::uint64_t most_multiplied_bytes = std::uint64_t{1} << 30U;
constexpr std::uint64_t most_scoring_bytes = std::uint64_t{160} << 20U;

/// What a device has free beyond its stage and `margin`.
std::uint64_t spare_bytes(const StagePlan& stage, std::uint64_t margin) {
  return stage.free_bytes - std::min(stage.free_bytes, stage.memory.total() + margin);
}

/// How many more slots of a group would take at most `most_bytes`, and at most half of what each
/// device has to spare beyond `margin`. It is 0 if the program has no use for the group.
int count_spare_slots(const Program& program, const Placement& placement, CacheGroup group,
                      std::uint64_t most_bytes, std::uint64_t margin) {
  const std::uint64_t slot_bytes = CacheLayout(program, placement.options.cache).slot_bytes(group);
  std::uint64_t slots = slot_bytes > 0 ? most_bytes / slot_bytes : 0;
  for (const StagePlan& stage : placement.stages) {
    const CacheLayout own = stage_layout(program, stage.ops, placement.options_for(stage));
    if (const std::uint64_t share = own.part_bytes(group)) {
      slots = std::min(slots, spare_bytes(stage, margin) / 2 / share);
    }
  }
  return static_cast<int>(slots);
}

void set_limits(const Program& program, const StageLimits& limits, Placement& placement) {
  placement.options.limits = limits;
  for (StagePlan& stage : placement.stages) {
    stage.memory = stage.device->estimate(program, stage.ops, placement.options_for(stage));
  }
}

}  // namespace

void multiply_limits(const Program& program, int most, std::uint64_t margin, Placement& placement) {
  StageLimits limits = placement.options.limits;
  const int spare =
      count_spare_slots(program, placement, CacheGroup::full, most_multiplied_bytes, margin);
  const int factor = std::min(most, 1 + spare / limits.pages);
  for (int* limit : {&limits.segments, &limits.outputs, &limits.pages, &limits.states}) {
    *limit *= factor;
  }
  set_limits(program, limits, placement);
}

void add_scoring_outputs(const Program& program, std::uint64_t margin, Placement& placement) {
  StageLimits limits = placement.options.limits;
  for (limits.outputs = limits.rows; limits.outputs > placement.options.limits.outputs;
       limits.outputs /= 2) {
    Placement larger = placement;
    set_limits(program, limits, larger);
    const auto has_room = [&](const StagePlan& now, const StagePlan& then) {
      return then.memory.total() <=
             now.memory.total() + std::min(most_scoring_bytes, spare_bytes(now, margin) / 2);
    };
    if (std::ranges::equal(placement.stages, larger.stages, has_room)) {
      placement = std::move(larger);
      return;
    }
  }
}

void add_prompt_cache_slots(const Program& program, std::uint64_t margin, Placement& placement) {
  StageLimits limits = placement.options.limits;
  const auto add = [&](int& slots, CacheGroup group, int wanted, std::uint64_t most_bytes) {
    if (const int more =
            std::min(wanted, count_spare_slots(program, placement, group, most_bytes, margin));
        more > 0) {
      slots += more;
      set_limits(program, limits, placement);
    }
  };
  if (needs_snapshots(CacheLayout(program, {}))) {
    add(limits.states, CacheGroup::recurrent,
        placement.uses_gpu() ? std::min(most_snapshots, snapshots_per_sequence * limits.segments)
                             : cpu_snapshots,
        most_snapshot_bytes);
  }
  add(limits.window_pages, CacheGroup::windowed, limits.pages - limits.window_pages,
      most_window_bytes);
}

}  // namespace kamerton
