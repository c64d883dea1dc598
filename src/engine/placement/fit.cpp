#include "engine/placement/fit.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "engine/placement/overrides.h"
#include "engine/placement/unloaded_experts.h"

namespace kamerton {
namespace {

bool has_experts(std::span<const Op> ops) {
  return std::ranges::any_of(
      ops, [](const Op& op) { return traits_of(op).tensor_use == TensorUse::experts; });
}

/// Whether the token table is also the output matrix, so that moving it would free nothing.
bool has_tied_table(const Program& program) {
  const auto lookup = std::ranges::find_if(
      program.ops, [](const Op& op) { return traits_of(op).tensor_use == TensorUse::lookup; });
  if (lookup == program.ops.end()) {
    return true;
  }
  const std::byte* table = traits_of(*lookup).tensors.front()->bytes.data();
  return std::ranges::any_of(program.ops, [&](const Op& op) {
    const OpTraits traits = traits_of(op);
    return traits.tensor_use == TensorUse::product && traits.tensors.front()->bytes.data() == table;
  });
}

bool overfills_host(const Fit& fit, const Machine& machine) {
  return fit.overfull && fit.placement.stages[*fit.overfull].device == machine.devices.front();
}

/// How much stays on the host.
struct Rung {
  int offloaded = 0;  ///< Units.
  int cpu_expert_layers = 0;
  bool cpu_table = false;
};

class Fitter {
 public:
  Fitter(const Program& program, const Machine& machine, const EngineOptions& options,
         const Capacity& capacity, std::vector<int> further_expert_layers)
      : program_(program),
        machine_(machine),
        options_(options),
        capacity_(capacity),
        further_expert_layers_(std::move(further_expert_layers)) {
    if (!options.gpu_layers) {
      margin_ = options.fit_margin;
    }
  }

  [[nodiscard]] Fit best() const {
    const bool streams =
        options_.stream && targets() > 0 && machine_.devices[main_device()]->info().streams_weights;
    if (!streams) {
      return descend(false);
    }
    Fit fit = descend(true);
    const std::string obstacle = fit.overfull && !overfills_host(fit, machine_)
                                     ? "there is no room to stage them"
                                     : second_copy(fit);
    if (obstacle.empty()) {
      return keep_caches_on_gpu(fit).value_or(fit);
    }
    fit = descend(false);
    fit.placement.warnings.push_back(
        fmt::format("prompts will not send the CPU's weights to {}, since {}",
                    machine_.devices[main_device()]->info().name, obstacle));
    return fit;
  }

 private:
  [[nodiscard]] int units() const { return count_units(program_); }
  [[nodiscard]] int targets() const { return static_cast<int>(machine_.devices.size()) - 1; }
  [[nodiscard]] int main_device() const { return options_.main_device + 1; }

  /// What the options allow, from the fastest to the one that asks least of the targets.
  [[nodiscard]] std::vector<Rung> ladder() const {
    if (targets() == 0) {
      return {{}};
    }
    const bool untied = !has_tied_table(program_);
    Rung rung{.offloaded = std::min(options_.gpu_layers.value_or(units()), units()),
              .cpu_expert_layers = std::min(options_.cpu_expert_layers.value_or(0), units() - 1)};
    rung.cpu_table = untied && (!further_expert_layers_.empty() ||
                                has_experts(program_.slice({0, end_of(rung.cpu_expert_layers)})));
    std::vector<Rung> rungs{rung};
    if (options_.gpu_layers) {
      return rungs;
    }
    if (untied && !std::exchange(rung.cpu_table, true)) {
      rungs.push_back(rung);
    }
    for (int layer = 0; layer < units() - 1 && !options_.cpu_expert_layers; ++layer) {
      if (has_experts(program_.slice(program_.layers[layer]))) {
        rung.cpu_expert_layers = layer + 1;
        rungs.push_back(rung);
      }
    }
    while (--rung.offloaded >= 0) {
      rungs.push_back(rung);
    }
    return rungs;
  }

  [[nodiscard]] int end_of(int layers) const {
    return layers == 0 ? 0 : program_.layers[layers - 1].end;
  }

  /// Stops at the first rung that the targets have room for, since later ones ask more of the host.
  [[nodiscard]] Fit descend(bool streams) const {
    Fit fit;
    for (const Rung& rung : ladder()) {
      fit = weigh(share_out(rung, streams));
      if (!fit.overfull || overfills_host(fit, machine_)) {
        if (!options_.gpu_layers && targets() > 0 && rung.offloaded < units()) {
          fit.placement.warnings.push_back(fmt::format(
              "only {} of {} layers fit on {}; the rest run on the CPU. A smaller -c helps",
              rung.offloaded, units(), machine_.devices[main_device()]->info().name));
        }
        break;
      }
    }
    return fit;
  }

  /// Where whole layers are left on the host, their attention and mixers slow every prompt. So a
  /// dense model leaves only their matrices, if up to a quarter more layers then make room.
  [[nodiscard]] std::optional<Fit> keep_caches_on_gpu(const Fit& whole) const {
    const int left = whole.split.units.front();
    if (left == 0 || whole.overfull || options_.gpu_layers || targets() > 1 ||
        has_experts(program_.ops)) {
      return std::nullopt;
    }
    Split split = whole.split;
    split.units = {0, units()};
    split.cpu_matrix_layers = left;
    for (; split.cpu_matrix_layers <= std::min(left + left / 4, units() - 1);
         ++split.cpu_matrix_layers) {
      if (Fit fit = weigh(split); !fit.overfull && second_copy(fit).empty()) {
        fit.placement.warnings.push_back(fmt::format(
            "the matrices of {} of {} layers do not fit on {}; the CPU multiplies them in "
            "generation. A smaller -c helps",
            split.cpu_matrix_layers, units() - 1, machine_.devices[main_device()]->info().name));
        return fit;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Split share_out(const Rung& rung, bool streams) const {
    Split split{.units = std::vector<int>(machine_.devices.size()),
                .cpu_expert_layers = rung.cpu_expert_layers,
                .further_expert_layers = further_expert_layers_,
                .cpu_table = rung.cpu_table,
                .streamer = streams ? std::optional(main_device()) : std::nullopt};
    split.units[0] = units() - rung.offloaded;
    if (rung.offloaded == 0) {
      return split;
    }
    if (options_.split && !options_.tensor_split.empty()) {
      follow_shares(rung.offloaded, split);
      return split;
    }
    split.units[main_device()] = rung.offloaded;
    if (options_.split && targets() > 1 && !fits(split, main_device())) {
      fill_in_turn(rung.offloaded, split);
    }
    return split;
  }

  void follow_shares(int offloaded, Split& split) const {
    const std::vector<double>& shares = options_.tensor_split;
    const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
    double so_far = 0;
    int dealt = 0;
    for (std::size_t index = 0; index < shares.size(); ++index) {
      so_far += shares[index];
      const auto end = static_cast<int>(std::lround(offloaded * so_far / total));
      split.units[index + 1] = end - std::exchange(dealt, end);
    }
  }

  /// Devices only take turns, so nothing is gained by balancing them. Each, from the last, takes
  /// all the units that it has room for, and the first takes what is left.
  void fill_in_turn(int offloaded, Split& split) const {
    split.units[main_device()] = 0;
    for (int device = targets(); device > 1; --device) {
      const auto give = [&](int count) {
        split.units[device] = count;
        split.units[1] = offloaded - count;
      };
      const auto counts = std::views::iota(1, offloaded + 1);
      const auto too_many = std::ranges::partition_point(counts, [&](int count) {
        give(count);
        return fits(split, device);
      });
      give(static_cast<int>(too_many - counts.begin()));
      offloaded -= split.units[device];
    }
  }

  /// Fills in the stage's memory, and says whether its device has that much.
  bool weigh_stage(const Placement& placement, StagePlan& stage) const {
    stage.memory = estimate(placement, stage);
    stage.free_bytes = room_for(placement, stage);
    const std::uint64_t margin = stage.device == machine_.devices.front() ? 0 : margin_;
    return stage.memory.total() + margin <= stage.free_bytes;
  }

  [[nodiscard]] MemoryUse estimate(const Placement& placement, const StagePlan& stage) const {
    return stage.device->estimate(program_, stage.ops, placement.options_for(stage));
  }

  [[nodiscard]] bool uses_host_memory(const StagePlan& stage) const {
    return stage.device == machine_.devices.front() || stage.device->info().shares_host_memory;
  }

  /// What its device has free. Of the host's memory, it can have only what other stages leave.
  [[nodiscard]] std::uint64_t room_for(const Placement& placement, const StagePlan& stage) const {
    if (!uses_host_memory(stage)) {
      return machine_.free_on(*stage.device);
    }
    std::uint64_t left = machine_.free_bytes.front();
    for (const StagePlan& other : placement.stages) {
      if (&other != &stage && uses_host_memory(other)) {
        left -= std::min(left, estimate(placement, other).total());
      }
    }
    return std::min(left, machine_.free_on(*stage.device));
  }

  [[nodiscard]] bool fits(const Split& split, int device) const {
    Placement placement = lay_out(program_, machine_.devices, split, options_, capacity_);
    const auto stage =
        std::ranges::find(placement.stages, machine_.devices[device], &StagePlan::device);
    return stage == placement.stages.end() || weigh_stage(placement, *stage);
  }

  /// Blames the host only if every target has room.
  [[nodiscard]] Fit weigh(const Split& split) const {
    Fit fit{split, lay_out(program_, machine_.devices, split, options_, capacity_)};
    std::vector<StagePlan>& stages = fit.placement.stages;
    for (int index = static_cast<int>(stages.size()) - 1; index >= 0 && !fit.overfull; --index) {
      if (!weigh_stage(fit.placement, stages[index])) {
        fit.overfull = index;
      }
    }
    return fit;
  }

  /// The host computes from a repacked copy, so streamed matrices are in its memory twice. Without
  /// room for that, every prompt would read them from disk. Returns the obstacle, if there is one.
  [[nodiscard]] std::string second_copy(const Fit& fit) const {
    std::uint64_t bytes = 0;
    for (const StagePlan& stage : fit.placement.stages) {
      // Pinned memory cannot be swapped out, so the host keeps some for everything else.
      bytes += std::max(streamed_bytes(program_, stage), stage.memory.pinned / 7 * 8);
    }
    const StagePlan& host = fit.placement.stages.front();
    if (bytes == 0 || host.memory.total() + bytes <= host.free_bytes) {
      return {};
    }
    return fmt::format("that needs another {} of host memory", format_bytes(bytes));
  }

  const Program& program_;
  const Machine& machine_;
  const EngineOptions& options_;
  const Capacity& capacity_;
  std::vector<int> further_expert_layers_;
  std::uint64_t margin_ = 0;
};

}  // namespace

Machine::Machine(const Device& host, std::span<const Device* const> targets)
    : devices{&host}, free_bytes{host.memory().free} {
  for (const Device* device : targets) {
    devices.push_back(device);
    // Where memory is shared, a driver's figure counts cached files as taken, or other programs as
    // absent. Only the host's is right, and the device's total is a limit on its share.
    const DeviceMemory memory = device->memory();
    free_bytes.push_back(device->info().shares_host_memory
                             ? std::min(memory.total, free_bytes.front())
                             : memory.free);
  }
}

std::uint64_t Machine::free_on(const Device& device) const {
  return free_bytes[std::ranges::find(devices, &device) - devices.begin()];
}

Fit find_fit(const Program& program, const Machine& machine, const EngineOptions& options,
             const Capacity& capacity) {
  const ExpertOverrides overrides = resolve_overrides(program, options.overrides);
  const auto fit_whole = [&](const Capacity& wanted) {
    return Fitter(program, machine, options, wanted, overrides.cpu_layers).best();
  };
  Fit fit = fit_whole(capacity);
  if (overfills_host(fit, machine) &&
      (!capacity.least_context ||
       fit_whole(capacity.shortened(*capacity.least_context)).overfull)) {
    fit = leave_experts_in_file(program, machine, options, capacity, fit).value_or(fit);
  }
  std::vector<std::string>& warnings = fit.placement.warnings;
  warnings.insert(warnings.end(), overrides.warnings.begin(), overrides.warnings.end());
  return fit;
}

std::optional<Fit> prefer_long_steps(
    const EngineOptions& options, int rows,
    const std::function<std::optional<Fit>(const EngineOptions&)>& attempt) {
  if (options.step_rows == 0) {
    EngineOptions longer = options;
    longer.step_rows = rows;
    if (std::optional<Fit> fit = attempt(longer)) {
      return fit;
    }
  }
  return attempt(options);
}

double fill_expert_slots(const Program& program, const Placement& placement, StagePlan& stage,
                         const SlotBudget& budget) {
  const auto estimate = [&](std::int64_t slots) {
    stage.expert_slots = static_cast<int>(slots);
    return stage.device->estimate(program, stage.ops, placement.options_for(stage));
  };
  const std::int64_t experts =
      traits_of(program.ops[stage.cached.front()]).tensors.front()->shape[2];
  // Memory is linear in the slots, but each also spares a GPU some room for misses.
  const MemoryUse one = estimate(1);
  const auto growth = static_cast<std::int64_t>(estimate(2).total() - one.total());
  const auto spare = static_cast<std::int64_t>(budget.all - one.total());
  const std::int64_t fitting = growth > 0 ? (spare + growth) / growth : experts;
  const auto allowed = static_cast<std::int64_t>(budget.slots / one.experts);
  stage.memory = estimate(std::clamp<std::int64_t>(std::min(fitting, allowed), 0, experts));
  return static_cast<double>(stage.expert_slots) / static_cast<double>(experts);
}

std::uint64_t streamed_bytes(const Program& program, const StagePlan& stage) {
  std::uint64_t bytes = 0;
  for (const int index : stage.streamed) {
    for (const Tensor* tensor : traits_of(program.ops[index]).tensors) {
      bytes += tensor->size_bytes();
    }
  }
  return bytes;
}

}  // namespace kamerton
