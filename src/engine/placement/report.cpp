#include "engine/placement/report.h"

#include <algorithm>

#include "base/error.h"
#include "base/units.h"
#include "engine/placement/fit.h"

namespace kamerton {
namespace {

bool reads_experts(const StagePlan& stage) {
  return !stage.cached.empty() && stage.device->info().kind != DeviceKind::gpu;
}

/// "4 layers, experts of 9": the layers that a stage holds, and those of which it has only experts.
std::string describe_share(const Program& program, const Placement& placement, int stage) {
  std::vector<bool> holds(program.ops.size());
  for (const StageRange& range : placement.routes.front().ranges) {
    std::fill(holds.begin() + range.ops.begin, holds.begin() + range.ops.end, range.stage == stage);
  }
  const int divided = placement.cpu_matrix_layers;
  const bool on_host = placement.stages[stage].device == placement.host;
  if (divided > 0 && on_host) {
    return fmt::format("matrices of {} layer{}", divided, divided == 1 ? "" : "s");
  }
  int layers = divided;
  int experts = 0;
  for (const OpRange layer : std::span(program.layers).subspan(divided)) {
    if (holds[layer.begin]) {
      ++layers;
    } else if (std::count(holds.begin() + layer.begin, holds.begin() + layer.end, true) > 0) {
      ++experts;
    }
  }
  if (layers == 0 && experts > 0) {
    return fmt::format("experts of {} layer{}", experts, experts == 1 ? "" : "s");
  }
  if (layers == 0 && holds.front()) {
    return "token table";
  }
  if (layers == 0) {
    return holds.back() ? "output" : "prompts";
  }
  return fmt::format("{} layer{}{}", layers, layers == 1 ? "" : "s",
                     experts > 0 ? fmt::format(", experts of {}", experts) : "");
}

}  // namespace

std::string summarize_plan(const Program& program, const Placement& placement) {
  if (placement.stages.size() == 1) {
    const StagePlan& stage = placement.stages.front();
    return stage.device->info().name + (stage.cached.empty()   ? ""
                                        : reads_experts(stage) ? " (experts read as needed)"
                                                               : " (cached experts)");
  }
  std::string text;
  for (int index = 0; index < std::ssize(placement.stages); ++index) {
    const StagePlan& stage = placement.stages[index];
    text += fmt::format("{}{} ({}{})", text.empty() ? "" : " + ", stage.device->info().name,
                        describe_share(program, placement, index),
                        reads_experts(stage) ? ", read as needed" : "");
  }
  return text;
}

std::vector<std::string> format_plan(const Program& program, const Placement& placement) {
  std::vector<std::string> lines;
  for (int index = 0; index < std::ssize(placement.stages); ++index) {
    const StagePlan& stage = placement.stages[index];
    const std::string& name = stage.device->info().name;
    lines.push_back(
        fmt::format("{} ({}): {} of weights, {} of cache and {} of scratch, in {} free", name,
                    describe_share(program, placement, index), format_bytes(stage.memory.weights),
                    format_bytes(stage.memory.cache), format_bytes(stage.memory.scratch),
                    format_bytes(stage.free_bytes)));
    if (!stage.cached.empty()) {
      lines.push_back(fmt::format(
          "{} caches {} of {} experts in each of {} layers, in {}; {}", name, stage.expert_slots,
          traits_of(program.ops[stage.cached.front()]).tensors.front()->shape[2],
          stage.cached.size(), format_bytes(stage.memory.experts),
          reads_experts(stage) ? "it reads the others from the file as needed"
                               : fmt::format("they all lie in {} of pinned memory",
                                             format_bytes(stage.memory.pinned))));
    }
    if (!stage.streamed.empty()) {
      const int first = placement.routes[1].min_rows;
      const int last = placement.routes.back().min_rows;
      lines.push_back(fmt::format("steps of {} tokens or more{} send {} of the CPU's weights to {}",
                                  first, last > first ? fmt::format(" ({} for experts)", last) : "",
                                  format_bytes(streamed_bytes(program, stage)), name));
    }
  }
  return lines;
}

std::vector<DeviceRates> measure_rates(const Placement& placement) {
  std::vector<DeviceRates> rates;
  rates.reserve(placement.stages.size());
  for (const StagePlan& stage : placement.stages) {
    rates.push_back(stage.device->measure_rates(placement.options_for(stage)));
  }
  return rates;
}

double limit_seconds(const Program& program, const Placement& placement,
                     std::span<const DeviceRates> rates, const Tally& tally) {
  const auto seconds_at = [](double amount, double rate) { return rate > 0 ? amount / rate : 0; };
  const std::int64_t rows = tally.rows / std::max<std::int64_t>(tally.steps, 1);
  double seconds = 0;
  for (const StageRange& range : placement.route_for(rows).ranges) {
    const Work work = work_of(program, range.ops, placement.options.cache, tally);
    seconds += std::max(seconds_at(work.bytes, rates[range.stage].read_bytes_per_second),
                        seconds_at(work.operations, rates[range.stage].operations_per_second));
  }
  return seconds;
}

double decode_limit(const Program& program, const Placement& placement,
                    std::span<const DeviceRates> rates, int depth) {
  const Segment segment{.rows = 1, .position = depth};
  const OutputRequest output;
  Tally tally;
  tally.add({.segments = {&segment, 1}, .outputs = {&output, 1}});
  return 1 / limit_seconds(program, placement, rates, tally);
}

}  // namespace kamerton
