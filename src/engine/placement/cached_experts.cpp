#include "engine/placement/cached_experts.h"

#include <algorithm>
#include <ranges>

namespace kamerton {
namespace {

/// Every step of a prompt fetches most of the experts that are not cached, however long it is.
constexpr int long_step_rows = 4096;
/// With this share, it gains little from taking in the experts of further layers.
constexpr double ample_share = 2.0 / 3;

/// What a cache needs to beat the CPU alone. Each rate lies midway between two kinds of bus, so
/// that noise does not change the answer.
struct Needs {
  double bus_bytes_per_second = 0;
  double share = 0;  ///< Of the experts.
};
/// If the CPU runs some misses, only a prompt's busier experts must cross: 8 lanes of PCIe 3 do.
constexpr Needs needs_with_cpu{.bus_bytes_per_second = 4.5e9};
constexpr Needs needs_alone{.bus_bytes_per_second = 9e9, .share = 1.0 / 8};

struct CacheFit {
  Fit fit;
  /// Of its experts, that the smallest cache holds. Negative if there is no room.
  double share = 1;
  bool has_spare_room = true;  ///< On each GPU, since the options bound its cache.
  bool can_pin = true;
};

class CacheFitter {
 public:
  CacheFitter(const Program& program, const Machine& machine, const EngineOptions& options,
              const Capacity& capacity)
      : program_(program), machine_(machine), options_(options), capacity_(capacity) {}

  /// A slot serves better than the same bytes of a layer's fixed experts, so it takes in layers
  /// until the caches are ample or at their bound, or the host is full.
  [[nodiscard]] std::optional<Fit> best(Split split, double least_share) const {
    const bool chosen =
        options_.cpu_expert_layers || options_.gpu_layers || !split.further_expert_layers.empty();
    const int most = chosen ? split.cpu_expert_layers : count_units(program_) - 1;
    const auto with_layers = [&](int layers) {
      split.cpu_expert_layers = layers;
      return weigh(split);
    };
    const auto wants_another_layer = [&](int count) {
      const CacheFit candidate = with_layers(count);
      return candidate.can_pin && candidate.share < ample_share && !candidate.has_spare_room;
    };
    const int least = split.cpu_expert_layers;
    const auto counts = std::views::iota(least, most);
    const auto settled = std::ranges::partition_point(counts, wants_another_layer);
    const int layers = least + static_cast<int>(settled - counts.begin());
    CacheFit candidate = with_layers(layers);
    if (!candidate.can_pin && layers > least) {
      candidate = with_layers(layers - 1);
    }
    return candidate.can_pin && candidate.share >= least_share
               ? std::optional(std::move(candidate.fit))
               : std::nullopt;
  }

 private:
  [[nodiscard]] CacheFit weigh(const Split& split) const {
    CacheFit candidate{{split, lay_out(program_, machine_.devices, split, options_, capacity_)}};
    Placement& placement = candidate.fit.placement;
    std::uint64_t host_bytes = 0;
    for (StagePlan& stage : placement.stages) {
      stage.free_bytes = machine_.free_on(*stage.device);
      stage.memory = stage.device->estimate(program_, stage.ops, placement.options_for(stage));
      const bool on_host = stage.device == placement.host;
      host_bytes += on_host ? stage.memory.total() : stage.memory.pinned;
      if (!on_host && stage.memory.total() + options_.fit_margin > stage.free_bytes) {
        candidate.share = -1;
        candidate.has_spare_room = false;
      } else if (!stage.cached.empty()) {
        fill_cache(stage, candidate);
      }
    }
    // Pinned memory cannot be swapped out, so the host keeps some for everything else.
    candidate.can_pin = host_bytes <= machine_.free_bytes.front() / 8 * 7;
    return candidate;
  }

  /// Gives the stage the slots that it has room for.
  void fill_cache(StagePlan& stage, CacheFit& candidate) const {
    std::uint64_t spare = stage.free_bytes - stage.memory.total() - options_.fit_margin;
    spare -= capacity_.caches_prompts ? spare / 16 : 0;  // For snapshots.
    SlotBudget budget{.all = stage.memory.total() + spare};
    budget.slots = options_.expert_cache_bytes.value_or(budget.slots);
    candidate.has_spare_room &= budget.slots <= spare;
    candidate.share = std::min(candidate.share,
                               fill_expert_slots(program_, candidate.fit.placement, stage, budget));
  }

  const Program& program_;
  const Machine& machine_;
  const EngineOptions& options_;
  const Capacity& capacity_;
};

/// The least share of the experts that is worth caching, unless a GPU with layers cannot cache any
/// or has too slow a bus. The user can ask for a cache all the same.
std::optional<double> find_least_share(const Program& program, const Machine& machine,
                                       const EngineOptions& options, const Split& split) {
  double share = 0;
  for (std::size_t index = 1; index < machine.devices.size(); ++index) {
    const Device& device = *machine.devices[index];
    if (split.units[index] == 0) {
      continue;
    }
    if (!device.info().caches_experts) {
      return std::nullopt;
    }
    if (options.expert_cache_bytes.value_or(0) > 0) {
      continue;
    }
    const bool shares = std::ranges::all_of(program.ops, [&](const Op& op) {
      const auto* experts = std::get_if<ExpertsOp>(&op);
      return experts == nullptr || device.shares_misses(program, *experts, options.stage.picks);
    });
    const Needs needs = shares ? needs_with_cpu : needs_alone;
    if (device.bus_bytes_per_second() < needs.bus_bytes_per_second) {
      return std::nullopt;
    }
    share = std::max(share, needs.share);
  }
  return share;
}

}  // namespace

std::optional<Fit> cache_experts(const Program& program, const Machine& machine,
                                 const EngineOptions& options, const Capacity& capacity,
                                 const Fit& plain) {
  const bool leaves_experts =
      std::ranges::any_of(plain.placement.stages, [&](const StagePlan& stage) {
        return stage.device == machine.devices.front() &&
               std::ranges::any_of(
                   present_ops(stage.ops, plain.placement.options_for(stage)), [&](int index) {
                     return traits_of(program.ops[index]).tensor_use == TensorUse::experts;
                   });
      });
  if (plain.overfull || plain.split.units.front() > 0 || !leaves_experts || !options.stream ||
      !plain.placement.stages.front().cached.empty()) {
    return std::nullopt;
  }
  const std::optional<double> least_share =
      find_least_share(program, machine, options, plain.split);
  if (!least_share) {
    return std::nullopt;
  }
  // With the token table on a GPU too, one stage runs the whole step.
  Split split = plain.split;
  split.caches_experts = true;
  split.cpu_table = false;
  split.streamer = std::nullopt;
  const std::optional<Fit> fit =
      prefer_long_steps(options, long_step_rows, [&](const EngineOptions& tried) {
        return CacheFitter(program, machine, tried, capacity).best(split, *least_share);
      });
  const auto caches = [](const StagePlan& stage) { return !stage.cached.empty(); };
  return fit && std::ranges::any_of(fit->placement.stages, caches) ? fit : std::nullopt;
}

}  // namespace kamerton
