#include "engine/placement.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "base/units.h"

namespace kamerton {
namespace {

constexpr int cpu_step_rows = 512;
constexpr int gpu_step_rows = 2048;

int checked_size(std::int64_t size) {
  if (size > std::numeric_limits<int>::max() / page_tokens) {
    throw ResourceError("the context is too large to address; lower -c or the sequence count");
  }
  return static_cast<int>(size);
}

StageLimits limits_for(const Capacity& capacity, int rows) {
  const std::int64_t sequences = capacity.sequences;
  StageLimits limits{.segments = capacity.sequences, .context = capacity.context};
  limits.pages = capacity.pages > 0
                     ? capacity.pages
                     : checked_size(sequences * divide_up(capacity.context, page_tokens));
  limits.rows = static_cast<int>(std::min<std::int64_t>(rows, sequences * capacity.context));
  limits.outputs = std::min(limits.rows, std::max(capacity.outputs, capacity.sequences));
  limits.adjustments = checked_size(sequences * capacity.adjustments);
  return limits;
}

/// Tries placements of one program. Its units are the layers and, last, the output matrix.
class Placer {
 public:
  Placer(const Program& program, const Device& host, std::span<const Device* const> targets,
         const EngineOptions& options, const Capacity& capacity)
      : program_(program), host_(host), targets_(targets), options_(options), capacity_(capacity) {}

  [[nodiscard]] Placement best() const {
    const int wanted =
        targets_.empty() ? 0 : std::min(options_.gpu_layers.value_or(units()), units());
    for (int offloaded = wanted;; --offloaded) {
      Placement placement = offload(offloaded);
      const StagePlan* overfull = find_overfull(placement);
      if (overfull == nullptr) {
        if (offloaded < wanted) {
          log::warning(
              "only {} of {} layers fit on {}; the rest run on the CPU. A smaller -c helps",
              offloaded, wanted, targets_.front()->info().name);
        }
        return placement;
      }
      if (options_.gpu_layers || overfull->device == &host_) {
        fail(*overfull);
      }
    }
  }

 private:
  [[nodiscard]] int units() const { return static_cast<int>(program_.layers.size()) + 1; }

  /// The first op of a unit. The token table goes with the first layer.
  [[nodiscard]] int first_op(int unit) const {
    if (unit == 0) {
      return 0;
    }
    return unit == units() ? program_.all().end : program_.layers[unit - 1].end;
  }

  /// Prefers one device to several, which would only take turns.
  [[nodiscard]] Placement offload(int offloaded) const {
    std::vector<double> shares(targets_.size());
    if (offloaded == 0) {
      return cut(0, shares);
    }
    if (options_.split && !options_.tensor_split.empty()) {
      std::ranges::copy(options_.tensor_split, shares.begin());
      return cut(offloaded, shares);
    }
    shares[options_.main_device] = 1;
    Placement alone = cut(offloaded, shares);
    if (!options_.split || targets_.size() == 1 || find_overfull(alone) == nullptr) {
      return alone;
    }
    std::ranges::transform(targets_, shares.begin(), [](const Device* device) {
      return static_cast<double>(device->memory().free) + 1;
    });
    return cut(offloaded, shares);
  }

  [[nodiscard]] Placement cut(int offloaded, std::span<const double> shares) const {
    Placement placement{.options = options_.stage};
    int unit = 0;
    const auto add_stage = [&](const Device& device, int end) {
      if (end > unit) {
        placement.stages.push_back({.device = &device, .ops = {first_op(unit), first_op(end)}});
        unit = end;
      }
    };
    const int kept = units() - offloaded;
    add_stage(host_, kept);
    const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
    double so_far = 0;
    for (std::size_t index = 0; index < shares.size() && offloaded > 0; ++index) {
      so_far += shares[index];
      add_stage(*targets_[index], kept + static_cast<int>(std::lround(offloaded * so_far / total)));
    }

    placement.options.limits = limits_for(capacity_, step_rows(options_, placement.uses_gpu()));
    for (StagePlan& stage : placement.stages) {
      stage.memory = stage.device->estimate(program_, stage.ops, placement.options);
    }
    return placement;
  }

  static const StagePlan* find_overfull(const Placement& placement) {
    const auto found = std::ranges::find_if(placement.stages, [](const StagePlan& stage) {
      return stage.memory.total() > stage.device->memory().free;
    });
    return found == placement.stages.end() ? nullptr : &*found;
  }

  [[noreturn]] void fail(const StagePlan& stage) const {
    const MemoryUse& memory = stage.memory;
    throw ResourceError(
        "the model needs {} on {} ({} of weights, {} of KV cache for a context of {}, {} of "
        "scratch), but {} is free; lower -c{}, or use a smaller file",
        format_bytes(memory.total()), stage.device->info().name, format_bytes(memory.weights),
        format_bytes(memory.cache), capacity_.context, format_bytes(memory.scratch),
        format_bytes(stage.device->memory().free), stage.device == &host_ ? "" : " or -ngl");
  }

  const Program& program_;
  const Device& host_;
  std::span<const Device* const> targets_;
  const EngineOptions& options_;
  const Capacity& capacity_;
};

void check_device_options(const EngineOptions& options, std::size_t devices) {
  if (options.main_device > 0 && std::cmp_greater_equal(options.main_device, devices)) {
    throw ArgumentError("-mg is {}, but there are {} devices to offload to, numbered from 0",
                        options.main_device, devices);
  }
  if (options.tensor_split.size() > devices) {
    throw ArgumentError("-ts has {} shares, but there are {} devices to offload to",
                        options.tensor_split.size(), devices);
  }
}

/// A pick that no device in use knows would be ignored in silence.
void check_picks(const Placement& placement) {
  const Picks& picks = placement.options.picks;
  for (const auto& [name, candidate] : picks.all()) {
    bool known = false;
    for (const StagePlan& stage : placement.stages) {
      for (const Choice& choice : stage.device->choices()) {
        known = known || (choice.name == name && picks.get(choice) == candidate);
      }
    }
    if (!known) {
      throw ArgumentError("no device in use has a choice '{}'; `kamerton devices` lists them",
                          name);
    }
  }
}

std::vector<const Device*> find_targets(DeviceRegistry& registry, const EngineOptions& options) {
  std::vector<const Device*> targets;
  for (const std::string& name : options.devices) {
    const Device* device = &registry.find(name);
    if (device != &registry.cpu() && std::ranges::count(targets, device) == 0) {
      targets.push_back(device);
    }
  }
  if (!options.devices.empty() || options.gpu_layers == 0) {
    return targets;
  }
  targets = registry.all();
  std::erase_if(targets,
                [](const Device* device) { return device->info().kind != DeviceKind::gpu; });
  if (targets.empty() && options.gpu_layers) {
    log::warning(
        "-ngl asks for a GPU, but none is usable, so the CPU runs the model; see "
        "`kamerton devices`");
  }
  return targets;
}

}  // namespace

bool Placement::uses_gpu() const {
  return std::ranges::any_of(
      stages, [](const StagePlan& stage) { return stage.device->info().kind == DeviceKind::gpu; });
}

std::string Placement::describe(const Program& program) const {
  if (stages.size() == 1) {
    return stages.front().device->info().name;
  }
  std::string text;
  for (const StagePlan& stage : stages) {
    const auto layers = std::ranges::count_if(program.layers, [&](OpRange layer) {
      return layer.begin >= stage.ops.begin && layer.end <= stage.ops.end;
    });
    text += fmt::format("{}{} ({} layer{})", text.empty() ? "" : " + ", stage.device->info().name,
                        layers, layers == 1 ? "" : "s");
  }
  return text;
}

int step_rows(const EngineOptions& options, bool gpu) {
  const int usual = gpu ? gpu_step_rows : cpu_step_rows;
  const int rows = options.step_rows > 0 ? options.step_rows : usual;
  return options.batch_rows > 0 ? std::min(rows, options.batch_rows) : rows;
}

Placement place(const Program& program, const Device& host, std::span<const Device* const> targets,
                const EngineOptions& options, const Capacity& capacity) {
  KAMERTON_ASSERT(capacity.context > 0 && capacity.sequences > 0);
  check_cache_formats(program.ops, options.stage.cache);
  if (!targets.empty()) {
    check_device_options(options, targets.size());
  }
  Placement placement = Placer(program, host, targets, options, capacity).best();
  check_picks(placement);
  return placement;
}

Placement place(const Program& program, DeviceRegistry& registry, const EngineOptions& options,
                const Capacity& capacity) {
  return place(program, registry.cpu(), find_targets(registry, options), options, capacity);
}

}  // namespace kamerton
