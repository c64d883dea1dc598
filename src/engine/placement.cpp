#include "engine/placement.h"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include "backends/offload_request.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/placement/cached_experts.h"
#include "engine/placement/fit.h"
#include "engine/placement/remedies.h"
#include "engine/placement/report.h"
#include "engine/placement/spare_slots.h"
#include "engine/tuner/device_race.h"
#include "engine/tuner/tuner.h"

namespace kamerton {
namespace {

constexpr int cpu_step_rows = 512;
constexpr int gpu_step_rows = 2048;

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

/// Its memory would be counted twice.
void check_other_card(const DeviceInfo& added, std::span<const Device* const> targets) {
  for (const Device* target : targets) {
    if (target->info().is_same_card(added)) {
      throw ArgumentError("-dev names {} and {}, which are the same card; keep one of them",
                          target->info().name, added.name);
    }
  }
}

/// A pick that no device in use knows would be ignored in silence.
void check_picks(const Placement& placement) {
  const Picks picks = without_offload(placement.options.picks);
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

void use_spare_memory(const Program& program, const Capacity& capacity, std::uint64_t margin,
                      Placement& placement) {
  if (capacity.most_multiples > 1) {
    multiply_limits(program, capacity.most_multiples, margin, placement);
  }
  if (capacity.caches_prompts) {
    add_prompt_cache_slots(program, margin, placement);
  }
  if (capacity.scores_prompts && program.find(EntryPoint::Yield::rows) == nullptr) {
    add_scoring_outputs(program, margin, placement);
  }
}

}  // namespace

Capacity Capacity::shortened(int tokens) const {
  Capacity shorter = *this;
  shorter.context = tokens;
  shorter.pages = static_cast<int>(divide_up(std::int64_t{pages} * divide_up(tokens, page_tokens),
                                             divide_up(context, page_tokens)));
  return shorter;
}

StageOptions Placement::options_for(const StagePlan& stage) const {
  StageOptions own = options;
  if (const auto found = tuned.find(stage.device); found != tuned.end()) {
    own.picks = found->second.overridden_by(options.picks);
  }
  own.absent = stage.absent;
  own.streamed = stage.streamed;
  own.cached = stage.cached;
  own.expert_slots = stage.expert_slots;
  return own;
}

const StageRoute& Placement::route_for(std::int64_t rows) const {
  return *std::prev(std::ranges::upper_bound(routes, rows, {}, &StageRoute::min_rows));
}

bool Placement::uses_gpu() const {
  return std::ranges::any_of(
      stages, [](const StagePlan& stage) { return stage.device->info().kind == DeviceKind::gpu; });
}

std::string Placement::describe(const Program& program) const {
  return summarize_plan(program, *this);
}

int step_rows(const EngineOptions& options, bool gpu) {
  const int usual = gpu ? gpu_step_rows : cpu_step_rows;
  const int rows = options.step_rows > 0 ? options.step_rows : usual;
  return options.batch_rows > 0 ? std::min(rows, options.batch_rows) : rows;
}

int step_rows(const EngineOptions& options, const DeviceInfo& device) {
  const int rows = step_rows(options, device.kind == DeviceKind::gpu);
  const bool shorter = options.step_rows == 0 && device.usual_step_rows > 0;
  return shorter ? std::min(rows, device.usual_step_rows) : rows;
}

Placement place(const Program& program, const Device& host, std::span<const Device* const> targets,
                const EngineOptions& options, const Capacity& capacity) {
  KAMERTON_ASSERT(capacity.context > 0 && capacity.sequences > 0);
  std::ignore = CacheLayout(program, options.stage.cache);  // It checks the formats.
  if (!targets.empty()) {
    check_device_options(options, targets.size());
  }
  const Machine machine(host, targets);
  Fit fit = find_fit(program, machine, options, capacity);
  if (fit.overfull) {
    throw ResourceError("{}", explain_misfit(program, machine, options, capacity, fit));
  }
  if (std::ranges::any_of(fit.placement.stages,
                          [](const StagePlan& stage) { return stage.memory.pinned > 0; })) {
    EngineOptions unstreamed = options;
    unstreamed.stream = false;
    if (Fit slower = find_fit(program, machine, unstreamed, capacity); !slower.overfull) {
      fit.placement.fallback = std::make_shared<const Placement>(std::move(slower.placement));
    }
  }
  if (std::optional<Fit> faster = cache_experts(program, machine, options, capacity, fit)) {
    faster->placement.fallback = fit.placement.fallback
                                     ? fit.placement.fallback
                                     : std::make_shared<const Placement>(std::move(fit.placement));
    fit = std::move(*faster);
  }
  check_picks(fit.placement);
  return std::move(fit.placement);
}

Placement place_beside(const Program& program, std::string_view name, const Device& host,
                       std::span<const Device* const> targets, const EngineOptions& options,
                       const std::function<Capacity(bool on_gpu)>& capacity_on) {
  const auto place_on = [&](std::span<const Device* const> target) {
    Capacity capacity = capacity_on(!target.empty());
    capacity.context_flags = {};
    return place(program, host, target,
                 {.gpu_layers = all_layers,
                  .stream = false,
                  .step_rows = capacity.least_rows,
                  .stage = {.threads = options.stage.threads,
                            .copy_weights = options.stage.copy_weights,
                            .lock_memory = options.stage.lock_memory},
                  .tuned = options.tuned},
                 capacity);
  };
  if (!targets.empty()) {
    try {
      return place_on(targets.first(1));
    } catch (const ResourceError& error) {
      log::debug("{}", error.what());
      log::warning("{} does not fit on {}, and runs on the CPU", name,
                   targets.front()->info().name);
    }
  }
  return place_on({});
}

std::vector<const Device*> find_targets(DeviceRegistry& registry, const EngineOptions& options) {
  std::vector<const Device*> targets;
  for (const std::string& name : options.devices) {
    const Device* device = &registry.find(name);
    if (device != &registry.cpu() && std::ranges::count(targets, device) == 0) {
      check_other_card(device->info(), targets);
      targets.push_back(device);
    }
  }
  if (!options.devices.empty() || (options.gpu_layers == 0 && !options.stream)) {
    return targets;
  }
  return registry.default_gpus();
}

std::vector<const Device*> choose_devices(const Program& program, DeviceRegistry& registry,
                                          const EngineOptions& options) {
  std::vector<const Device*> targets =
      tuner::choose_targets(program, registry, options,
                            options.tune ? tuner::Racing::unless_stored : tuner::Racing::never);
  if (OffloadRequest::read(options.stage.picks).given() && !targets.empty()) {
    log::warning(
        "xdna2: the NPU takes only what {} leaves to the CPU; add -dev CPU to give it more",
        targets.front()->info().name);
  }
  return targets;
}

Placement settle(const Program& program, const Device& host, std::span<const Device* const> targets,
                 const EngineOptions& options, const Capacity& capacity) {
  Placement placement = place(program, host, targets, options, capacity);
  if (options.tune) {
    placement = tuner::retune(program, host, targets, options, capacity, std::move(placement),
                              tuner::default_store());
  }
  use_spare_memory(program, capacity, options.fit_margin, placement);
  if (placement.fallback) {
    Placement fallback = *placement.fallback;
    use_spare_memory(program, capacity, options.fit_margin, fallback);
    placement.fallback = std::make_shared<const Placement>(std::move(fallback));
  }
  for (const std::string& line : format_plan(program, placement)) {
    // With one device to choose from, there is no decision to show.
    log::write(targets.empty() ? log::Level::debug : log::Level::info, line);
  }
  for (const std::string& line : list_idle_settings(program, placement.options)) {
    log::info("{}", line);
  }
  for (const std::string& warning : placement.warnings) {
    log::warning("{}", warning);
  }
  return placement;
}

Placement place(const Program& program, DeviceRegistry& registry, const EngineOptions& options,
                const Capacity& capacity) {
  return settle(program, registry.cpu(), choose_devices(program, registry, options), options,
                capacity);
}

}  // namespace kamerton
