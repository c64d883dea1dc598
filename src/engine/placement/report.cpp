#include "engine/placement/report.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "engine/cache_contents.h"
#include "engine/placement/fit.h"

namespace kamerton {
namespace {

bool reads_experts(const StagePlan& stage) {
  return !stage.cached.empty() && stage.device->info().kind != DeviceKind::gpu;
}

/// How much of a layer a stage has, from the most to the least.
enum class Share { layer, matrices, experts, none };

/// A layer is where its last cache is, or its first op if it has none.
Share share_of(const Program& program, OpRange layer, const std::vector<bool>& holds) {
  Share share = Share::none;
  int anchor = layer.begin;
  for (int index = layer.begin; index < layer.end; ++index) {
    const OpTraits traits = traits_of(program.ops[index]);
    anchor = traits.kv || traits.state_floats > 0 ? index : anchor;
    if (holds[index] && traits.tensor_use == TensorUse::product) {
      share = Share::matrices;
    } else if (holds[index] && traits.tensor_use == TensorUse::experts) {
      share = std::min(share, Share::experts);
    }
  }
  return holds[anchor] ? Share::layer : share;
}

/// For a stage that has no share of any layer.
std::string_view describe_ends(const Program& program, const std::vector<bool>& holds) {
  const auto has = [&](TensorUse use) {
    return std::ranges::any_of(std::views::iota(0, program.all().end), [&](int index) {
      return holds[index] && traits_of(program.ops[index]).tensor_use == use;
    });
  };
  if (holds.back()) {
    return "output";
  }
  if (has(TensorUse::unloaded)) {
    return has(TensorUse::lookup) ? "token and n-gram tables" : "n-gram table";
  }
  if (has(TensorUse::lookup)) {
    return "token table";
  }
  return std::ranges::count(holds, true) > 0 ? "single ops" : "prompts";
}

/// "4 layers, experts of 9": the layers that a stage holds, and those of which it has only a part.
std::string describe_share(const Program& program, const Placement& placement, int stage) {
  std::vector<bool> holds(program.ops.size());
  for (const StageRange& range : placement.routes.front().ranges) {
    std::fill(holds.begin() + range.ops.begin, holds.begin() + range.ops.end, range.stage == stage);
  }
  std::string text;
  for (const auto& [share, words] : {std::pair{Share::layer, ""},
                                     {Share::matrices, "matrices of "},
                                     {Share::experts, "experts of "}}) {
    const auto count = std::ranges::count(
        program.layers, share, [&](OpRange layer) { return share_of(program, layer, holds); });
    if (count > 0) {
      text += text.empty() ? fmt::format("{}{} layer{}", words, count, count == 1 ? "" : "s")
                           : fmt::format(", {}{}", words, count);
    }
  }
  return text.empty() ? std::string(describe_ends(program, holds)) : text;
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
                        stage.cached.empty()   ? ""
                        : reads_experts(stage) ? ", read as needed"
                                               : ", cached experts");
  }
  return text;
}

std::uint64_t unloaded_bytes(const Program& program) {
  std::uint64_t bytes = 0;
  for (const Op& op : program.ops) {
    const OpTraits traits = traits_of(op);
    for (const Tensor* tensor : traits.tensors) {
      bytes += traits.tensor_use == TensorUse::unloaded ? tensor->size_bytes() : 0;
    }
  }
  return bytes;
}

std::vector<std::string> list_idle_settings(const Program& program, const StageOptions& options) {
  std::vector<std::string> lines;
  const CacheLayout layout(program, options.cache);
  const bool sets_keys = options.cache.keys != CacheFormats().keys;
  const bool sets_values = options.cache.values != CacheFormats().values;
  if (!has_keys(layout) && (sets_keys || sets_values)) {
    lines.emplace_back("-ctk and -ctv have no effect: this model has no KV cache");
  } else if (!has_values(layout) && sets_values) {
    lines.emplace_back("-ctv has no effect: this model's cache holds only keys, which -ctk sets");
  }
  if (unloaded_bytes(program) > 0 && (options.copy_weights || options.lock_memory)) {
    lines.emplace_back(
        "--no-mmap and --mlock have no effect on the n-gram table, which stays in the file");
  }
  return lines;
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
  if (const std::uint64_t bytes = unloaded_bytes(program); bytes > 0) {
    lines.push_back(fmt::format("{} reads the {} of the n-gram table from the file as needed",
                                placement.host->info().name, format_bytes(bytes)));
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
