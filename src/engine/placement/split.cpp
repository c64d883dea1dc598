#include "engine/placement/split.h"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton {
namespace {

constexpr int never = std::numeric_limits<int>::max();

int checked_size(std::int64_t size) {
  if (size > std::numeric_limits<int>::max() / page_tokens) {
    throw ResourceError("the context is too large to address; lower -c or the sequence count");
  }
  return static_cast<int>(size);
}

StageLimits limits_for(const Program& program, const Capacity& capacity, int rows) {
  if (std::ranges::any_of(program.ops, needs_whole_sequences)) {
    rows = std::max(rows, capacity.context);  // Its sequences cannot be cut into chunks.
  }
  const std::int64_t sequences = capacity.sequences;
  StageLimits limits{
      .segments = capacity.sequences, .context = capacity.context, .states = capacity.sequences};
  limits.pages = capacity.pages > 0
                     ? capacity.pages
                     : checked_size(sequences * divide_up(capacity.context, page_tokens));
  limits.rows = static_cast<int>(std::min<std::int64_t>(rows, sequences * capacity.context));
  limits.outputs = std::min(limits.rows, std::max(capacity.outputs, capacity.sequences));
  limits.adjustments = checked_size(sequences * capacity.adjustments);
  return limits;
}

/// Where one op runs. Devices are numbered as in Split::units.
struct Seat {
  int home = 0;
  int visit_rows = never;  ///< Batches of this many rows run it on the streaming device instead.
};

int first_op(const Program& program, int unit) {
  if (unit == 0) {
    return 0;
  }
  return unit == count_units(program) ? program.all().end : program.layers[unit - 1].end;
}

/// Sending a matrix pays once it multiplies `rows` rows, and an expert sees only some of a batch.
/// Norm and Route ops go along, to save handing the residual back and forth.
int visit_rows(const Program& program, const Op& op, int rows) {
  if (const auto* experts = std::get_if<ExpertsOp>(&op)) {
    const std::int64_t used = program.activations[experts->route].width / 2;
    return static_cast<int>(std::min<std::int64_t>(rows * experts->gate.shape[2] / used, never));
  }
  const bool visits = std::holds_alternative<LinearOp>(op) || std::holds_alternative<NormOp>(op) ||
                      std::holds_alternative<RouteOp>(op);
  return visits ? rows : never;
}

std::vector<Seat> find_homes(const Program& program, const Split& split) {
  std::vector<Seat> seats(program.ops.size());
  int unit = 0;
  for (int device = 0; device < std::ssize(split.units); ++device) {
    for (const int end = unit + split.units[device]; unit < end; ++unit) {
      for (int index = first_op(program, unit); index < first_op(program, unit + 1); ++index) {
        const Op& op = program.ops[index];
        const bool kept =
            (std::holds_alternative<ExpertsOp>(op) && unit < split.cpu_expert_layers) ||
            (std::holds_alternative<EmbedOp>(op) && split.cpu_table);
        seats[index].home = kept ? 0 : device;
      }
    }
  }
  return seats;
}

void plan_visits(const Program& program, int stream_rows, int max_rows, std::span<Seat> seats) {
  // Ops after KeepOutputs see too few rows.
  for (int index = 0; index < std::ssize(seats) && !program.runs_on_outputs(index); ++index) {
    const int rows = visit_rows(program, program.ops[index], stream_rows);
    if (seats[index].home == 0 && rows <= max_rows) {
      seats[index].visit_rows = rows;
    }
  }
}

/// Its range is empty if the device has nothing to do.
StagePlan plan_stage(const Program& program, std::span<const Seat> seats, int device,
                     bool streams) {
  StagePlan stage;
  for (int index = 0; index < std::ssize(seats); ++index) {
    const bool visits = streams && seats[index].visit_rows != never;
    if (seats[index].home != device && !visits) {
      continue;
    }
    if (stage.ops.end == 0) {
      stage.ops = {index, index};
    }
    for (; stage.ops.end < index; ++stage.ops.end) {
      stage.absent.push_back(stage.ops.end);
    }
    ++stage.ops.end;
    const Op& op = program.ops[index];
    if (visits && (std::holds_alternative<LinearOp>(op) || std::holds_alternative<ExpertsOp>(op))) {
      stage.streamed.push_back(index);
    }
  }
  return stage;
}

std::vector<StageRoute> plan_routes(std::span<const Seat> seats, std::span<const int> stage_of,
                                    int streamer) {
  std::set<int> thresholds{0};
  for (const Seat& seat : seats) {
    thresholds.insert(seat.visit_rows);
  }
  thresholds.erase(never);
  std::vector<StageRoute> routes;
  for (const int rows : thresholds) {
    std::vector<Leg> legs;
    for (int index = 0; index < std::ssize(seats); ++index) {
      const int stage = stage_of[rows >= seats[index].visit_rows ? streamer : seats[index].home];
      if (legs.empty() || legs.back().stage != stage) {
        legs.push_back({stage, {index, index}});
      }
      ++legs.back().ops.end;
    }
    routes.push_back({rows, std::move(legs)});
  }
  return routes;
}

}  // namespace

int count_units(const Program& program) {
  return static_cast<int>(program.layers.size()) + 1;
}

Placement lay_out(const Program& program, std::span<const Device* const> devices,
                  const Split& split, const EngineOptions& options, const Capacity& capacity) {
  std::vector<Seat> seats = find_homes(program, split);
  if (split.streamer) {
    const bool gpu = devices[*split.streamer]->info().kind == DeviceKind::gpu;
    plan_visits(program, options.stream_rows,
                limits_for(program, capacity, step_rows(options, gpu)).rows, seats);
  }
  Placement placement{.host = devices.front(), .options = options.stage};
  std::vector<int> stage_of;
  for (int device = 0; device < std::ssize(devices); ++device) {
    stage_of.push_back(static_cast<int>(placement.stages.size()));
    StagePlan stage = plan_stage(program, seats, device, split.streamer == device);
    if (stage.ops.end > 0) {
      stage.device = devices[device];
      placement.stages.push_back(std::move(stage));
    }
  }
  placement.routes = plan_routes(seats, stage_of, split.streamer.value_or(0));
  placement.tuned = options.tuned;
  placement.step_rows = step_rows(options, placement.uses_gpu());
  placement.options.limits = limits_for(program, capacity, placement.step_rows);
  return placement;
}

}  // namespace kamerton
