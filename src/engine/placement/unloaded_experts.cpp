#include "engine/placement/unloaded_experts.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/units.h"

namespace kamerton {
namespace {

/// Every step of a prompt reads most of the experts that have no slot, however long it is.
constexpr int rereading_step_rows = 2048;

std::optional<Fit> fit_slots(const Program& program, const Machine& machine,
                             const EngineOptions& options, const Capacity& capacity,
                             const Split& split) {
  Fit fit{split, lay_out(program, machine.devices, split, options, capacity)};
  Placement& placement = fit.placement;
  // The system needs some memory to read the file through.
  std::uint64_t room = machine.free_bytes.front() / 8 * 7;
  for (StagePlan& stage : placement.stages) {
    stage.free_bytes = machine.free_on(*stage.device);
    stage.memory = stage.device->estimate(program, stage.ops, placement.options_for(stage));
    if (stage.device != placement.host && stage.memory.total() > stage.free_bytes) {
      return std::nullopt;
    }
    if (stage.device != placement.host && stage.device->info().shares_host_memory) {
      room -= std::min(room, stage.memory.total());
    }
  }
  StagePlan& host = placement.stages.front();
  for (const int index : present_ops(host.ops, placement.options_for(host))) {
    if (traits_of(program.ops[index]).tensor_use == TensorUse::experts) {
      host.cached.push_back(index);
    }
  }
  if (host.cached.empty()) {
    return std::nullopt;
  }
  fill_expert_slots(program, placement, host, {.all = room});
  const int used = program.used_experts(traits_of(program.ops[host.cached.front()]).route);
  return host.expert_slots >= used && host.memory.total() <= room ? std::optional(std::move(fit))
                                                                  : std::nullopt;
}

}  // namespace

std::optional<Fit> leave_experts_in_file(const Program& program, const Machine& machine,
                                         const EngineOptions& options, const Capacity& capacity,
                                         const Fit& overfull) {
  if (!machine.devices.front()->info().caches_experts || options.stage.copy_weights ||
      options.stage.lock_memory) {
    return std::nullopt;
  }
  std::optional<Fit> fit =
      prefer_long_steps(options, rereading_step_rows, [&](const EngineOptions& tried) {
        return fit_slots(program, machine, tried, capacity, overfull.split);
      });
  if (fit) {
    fit->placement.warnings = overfull.placement.warnings;
    fit->placement.warnings.push_back(fmt::format(
        "the model needs {} of the host's memory, and {} is free, so its experts are read from the "
        "file as needed, which is slower",
        format_bytes(overfull.placement.stages.front().memory.total()),
        format_bytes(machine.free_bytes.front())));
  }
  return fit;
}

}  // namespace kamerton
