#include "engine/placement/split.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/cache_contents.h"
#include "engine/sequences.h"

namespace kamerton {
namespace {

constexpr int never = std::numeric_limits<int>::max();

int checked_size(std::int64_t size) {
  if (size > std::numeric_limits<int>::max() / page_tokens) {
    throw ResourceError("the context is too large to address; lower -c or the sequence count");
  }
  return static_cast<int>(size);
}

/// Enough that the windowed group never runs out before the full one does. Beside its window, a
/// sequence may need a page to grow into and one to copy a shared page to.
int count_window_pages(int window, const StageLimits& limits) {
  const std::int64_t wanted = std::int64_t{limits.segments} * (pages_in_window(window) + 2) +
                              divide_up(limits.rows, page_tokens);
  return window == 0 ? 0 : static_cast<int>(std::min<std::int64_t>(limits.pages, wanted));
}

int count_pages(const CacheLayout& layout, const Capacity& capacity) {
  const std::int64_t sequences = capacity.sequences;
  const int whole = divide_up(capacity.context, page_tokens);
  if (capacity.pages == 0) {
    return checked_size(sequences * whole);
  }
  // Empty pages cost nothing, so no sequence need wait for another's, or for one to copy to.
  return has_keys(layout) ? capacity.pages
                          : std::max(capacity.pages, checked_size(sequences * (whole + 1)));
}

StageLimits limits_for(const Program& program, const Capacity& capacity, int rows) {
  rows = std::max(rows, capacity.least_rows);
  if (program.needs_whole_sequences(program.all())) {
    rows = std::max(rows, capacity.context);  // Its sequences cannot be cut into chunks.
  }
  const std::int64_t sequences = capacity.sequences;
  StageLimits limits{
      .segments = capacity.sequences, .context = capacity.context, .states = capacity.sequences};
  const CacheLayout layout(program, {});
  limits.pages = count_pages(layout, capacity);
  limits.rows = static_cast<int>(std::min<std::int64_t>(rows, sequences * capacity.context));
  limits.drafts = capacity.drafts;
  limits.adapters = program.adapters();
  const int generating = std::max(capacity.sequences, capacity.drafts ? max_decode_rows : 0);
  limits.outputs = std::min(limits.rows, std::max(capacity.outputs, generating));
  limits.window_pages = count_window_pages(layout.window(), limits);
  limits.adjustments = checked_size(std::int64_t{generating} * capacity.adjustments);
  return limits;
}

/// Where one op runs. Devices are numbered as in Split::units.
struct OpPlacement {
  int home = 0;
  int visit_rows = never;  ///< Batches of this many rows run it on the streaming device instead.
  bool cached = false;
};

int first_op(const Program& program, int unit) {
  if (unit == 0) {
    return 0;
  }
  return unit == count_units(program) ? program.all().end : program.layers[unit - 1].end;
}

/// Sending a matrix pays once it multiplies `rows` rows, and an expert sees only some of a batch.
/// Other ops that take rows one by one go along, to save handing the residual back and forth.
int visit_rows(const Program& program, const OpTraits& traits, int rows) {
  if (traits.tensor_use == TensorUse::experts) {
    const std::int64_t experts = traits.tensors.front()->shape[2];
    return static_cast<int>(
        std::min<std::int64_t>(rows * experts / program.used_experts(traits.route), never));
  }
  return traits.row_wise ? rows : never;
}

std::vector<OpPlacement> find_homes(const Program& program, const Split& split) {
  std::vector<OpPlacement> placed(program.ops.size());
  int unit = 0;
  for (int device = 0; device < std::ssize(split.units); ++device) {
    for (const int end = unit + split.units[device]; unit < end; ++unit) {
      const bool cpu_experts = unit < split.cpu_expert_layers ||
                               std::ranges::binary_search(split.further_expert_layers, unit);
      for (int index = first_op(program, unit); index < first_op(program, unit + 1); ++index) {
        const OpTraits traits = traits_of(program.ops[index]);
        const TensorUse use = traits.tensor_use;
        const bool kept = (use == TensorUse::experts && cpu_experts) ||
                          (traits.row_wise && unit < split.cpu_matrix_layers) ||
                          (use == TensorUse::lookup && split.cpu_table) ||
                          use == TensorUse::unloaded;
        placed[index].cached = kept && use == TensorUse::experts && split.caches_experts;
        placed[index].home = kept && !placed[index].cached ? 0 : device;
      }
    }
  }
  return placed;
}

/// The indices of the ops that use each shared cache, in order. A cache lies on one device, so they
/// must all run there.
std::map<int, std::vector<int>> find_sharers(const Program& program) {
  std::map<int, std::vector<int>> sharers;
  for (int index = 0; index < program.all().end; ++index) {
    if (const auto kv = traits_of(program.ops[index]).kv; kv && kv->shared) {
      sharers[*kv->shared].push_back(index);
    }
  }
  return sharers;
}

/// They run where the last of them does, or on the host if that device cannot run them all.
void gather_sharers(const Program& program, std::span<const Device* const> devices,
                    std::span<OpPlacement> placed) {
  for (const auto& [cache, ops] : find_sharers(program)) {
    const int home = placed[ops.back()].home;
    const auto is_supported = [&](int index) {
      return !devices[home]->why_unsupported(program, program.ops[index]);
    };
    const bool stays = std::ranges::all_of(ops, is_supported);
    for (const int index : ops) {
      // One that is the cause is left to `move_unsupported`, which says so.
      placed[index].home = stays || !is_supported(index) ? home : 0;
    }
  }
}

/// Moves to the host each op that its device cannot run. Returns a warning for each kind of op.
std::vector<std::string> move_unsupported(const Program& program,
                                          std::span<const Device* const> devices,
                                          std::span<OpPlacement> placed) {
  struct Moved {
    int count = 0;
    std::string first_reason;
  };
  std::map<std::pair<int, std::string_view>, Moved> moved;
  for (int index = 0; index < std::ssize(placed); ++index) {
    const Op& op = program.ops[index];
    int& home = placed[index].home;
    if (const auto reason = home > 0 ? devices[home]->why_unsupported(program, op) : std::nullopt) {
      ++moved.try_emplace({std::exchange(home, 0), traits_of(op).name}, Moved{0, *reason})
            .first->second.count;
    }
  }
  std::vector<std::string> warnings;
  warnings.reserve(moved.size());
  for (const auto& [kind, ops] : moved) {
    warnings.push_back(fmt::format("the CPU runs {} {} op{}, since on {} {}", ops.count,
                                   kind.second, ops.count > 1 ? "s" : "",
                                   devices[kind.first]->info().name, ops.first_reason));
  }
  return warnings;
}

void plan_visits(const Program& program, const Device& streamer, int stream_rows, int max_rows,
                 std::span<OpPlacement> placed) {
  // Ops after KeepOutputs see too few rows.
  for (int index = 0; index < std::ssize(placed) && !program.runs_on_outputs(index); ++index) {
    const Op& op = program.ops[index];
    const int rows =
        placed[index].home == 0 ? visit_rows(program, traits_of(op), stream_rows) : never;
    if (rows <= max_rows && !streamer.why_unsupported(program, op)) {
      placed[index].visit_rows = rows;
    }
  }
}

/// Its range is empty if the device has nothing to do.
StagePlan plan_stage(const Program& program, std::span<const OpPlacement> placed, int device,
                     bool streams) {
  StagePlan stage;
  for (int index = 0; index < std::ssize(placed); ++index) {
    const bool visits = streams && placed[index].visit_rows != never;
    if (placed[index].home != device && !visits) {
      continue;
    }
    if (stage.ops.end == 0) {
      stage.ops = {index, index};
    }
    for (; stage.ops.end < index; ++stage.ops.end) {
      stage.absent.push_back(stage.ops.end);
    }
    ++stage.ops.end;
    if (placed[index].cached && placed[index].home > 0) {
      stage.cached.push_back(index);
    }
    if (const TensorUse use = traits_of(program.ops[index]).tensor_use;
        visits && (use == TensorUse::product || use == TensorUse::experts)) {
      stage.streamed.push_back(index);
    }
  }
  return stage;
}

bool only_looks_up(const Program& program, OpRange ops) {
  return ops.begin == 0 && std::ranges::all_of(program.slice(ops), [](const Op& op) {
           const TensorUse use = traits_of(op).tensor_use;
           return use == TensorUse::lookup || use == TensorUse::unloaded;
         });
}

std::vector<StageRoute> plan_routes(std::span<const OpPlacement> placed,
                                    std::span<const int> stage_of, int streamer) {
  std::set<int> thresholds{0};
  for (const OpPlacement& op : placed) {
    thresholds.insert(op.visit_rows);
  }
  thresholds.erase(never);
  std::vector<StageRoute> routes;
  for (const int rows : thresholds) {
    std::vector<StageRange> ranges;
    for (int index = 0; index < std::ssize(placed); ++index) {
      const int stage = stage_of[rows >= placed[index].visit_rows ? streamer : placed[index].home];
      if (ranges.empty() || ranges.back().stage != stage) {
        ranges.push_back({stage, {index, index}});
      }
      ++ranges.back().ops.end;
    }
    routes.push_back({rows, std::move(ranges)});
  }
  return routes;
}

}  // namespace

int count_units(const Program& program) {
  return static_cast<int>(program.layers.size()) + 1;
}

Placement lay_out(const Program& program, std::span<const Device* const> devices,
                  const Split& split, const EngineOptions& options, const Capacity& capacity) {
  std::vector<OpPlacement> placed = find_homes(program, split);
  gather_sharers(program, devices, placed);
  Placement placement{.host = devices.front(),
                      .options = options.stage,
                      .warnings = move_unsupported(program, devices, placed)};
  if (split.streamer) {
    const Device& streamer = *devices[*split.streamer];
    plan_visits(program, streamer, options.stream_rows,
                limits_for(program, capacity, step_rows(options, streamer.info())).rows, placed);
  }
  std::vector<int> stage_of;
  for (int device = 0; device < std::ssize(devices); ++device) {
    stage_of.push_back(static_cast<int>(placement.stages.size()));
    StagePlan stage = plan_stage(program, placed, device, split.streamer == device);
    if (stage.ops.end > 0) {
      stage.device = devices[device];
      stage.only_looks_up = device == 0 && stage.absent.empty() &&
                            stage.ops.end < program.all().end && only_looks_up(program, stage.ops);
      placement.stages.push_back(std::move(stage));
    }
  }
  placement.routes = plan_routes(placed, stage_of, split.streamer.value_or(0));
  placement.tuned = options.tuned;
  placement.step_rows = step_rows(options, placement.uses_gpu());
  for (const StagePlan& stage : placement.stages) {
    if (const DeviceInfo& info = stage.device->info(); info.kind == DeviceKind::gpu) {
      placement.step_rows = std::min(placement.step_rows, step_rows(options, info));
    }
  }
  placement.options.limits = limits_for(program, capacity, placement.step_rows);
  return placement;
}

}  // namespace kamerton
