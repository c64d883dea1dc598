#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/backend.h"
#include "backends/registry/registry.h"

namespace kamerton {

/// The most that an engine will be asked to hold. Devices allocate for it, so keep it tight.
struct Capacity {
  int context = 0;  ///< Tokens in one sequence.
  int sequences = 1;
  int pages = 0;                ///< Shared by all sequences; 0 gives each a full context.
  int outputs = 0;              ///< Predictions in one step; 0 means one per sequence.
  int adjustments = 0;          ///< Logit adjustments for one prediction.
  bool caches_prompts = false;  ///< Spare memory then holds snapshots, and pages behind windows.
  bool drafts = false;          ///< Drafts are to be verified.
  bool scores_prompts = false;  ///< Spare memory then holds more predictions in one step.
  int least_rows = 0;           ///< A step has room for this many tokens, whatever -ub says.
  /// As spare memory allows, it holds up to this many times the sequences, pages and outputs.
  int most_multiples = 1;
  /// What sets the context, for the message when it does not fit. Empty if nothing can.
  std::string_view context_flags = "-c";
  /// If set, the caller would rather go down to this context than leave experts in the file.
  std::optional<int> least_context;

  /// The same with a shorter context, and its share of the pages.
  [[nodiscard]] Capacity shortened(int tokens) const;
};

/// A value of EngineOptions::gpu_layers that no model reaches.
inline constexpr int all_layers = 999;

/// Each device's picks, where StageOptions::picks do not force others.
using TunedPicks = std::map<const Device*, Picks>;

/// Sends the tensors whose names a regular expression finds to a device.
struct TensorOverride {
  std::string pattern;
  std::string device;

  /// llama.cpp's "CUDA_Host" is the host's memory too.
  [[nodiscard]] bool on_cpu() const {
    return device.starts_with("CPU") || device.ends_with("_Host");
  }
};

/// The user's say in where and how a model runs.
struct EngineOptions {
  /// The devices to offload to (-dev). Empty means any GPU; "CPU" alone means none.
  std::vector<std::string> devices;
  /// How many layers to offload, from the last, the output matrix counting as one (-ngl). Unset
  /// means as many as fit.
  std::optional<int> gpu_layers;
  /// How many layers, from the first, keep their experts on the CPU (-ncmoe). Unset means as few as
  /// will fit, or none if `gpu_layers` is set.
  std::optional<int> cpu_expert_layers;
  /// The first that matches a tensor decides (-ot). They can keep further experts on the CPU.
  std::vector<TensorOverride> overrides;
  /// The most that a GPU spends on caching experts that do not fit (--moe-cache-mib). Unset means
  /// all that is spare. Unless it is above 0, a GPU with a slow bus leaves them all to the CPU.
  std::optional<std::uint64_t> expert_cache_bytes;
  /// What an automatic fit leaves free on each device, for its driver and other programs (-fitt).
  std::uint64_t fit_margin = std::uint64_t{512} << 20U;
  /// Large batches send the CPU's matrices to a GPU (--no-op-offload clears it).
  bool stream = true;
  /// The fewest rows that a matrix, or the average expert, must multiply to be worth sending.
  int stream_rows = 32;
  bool split = true;                 ///< Layers may be spread over several devices (-sm).
  int main_device = 0;               ///< The device to prefer, as an index into the list (-mg).
  std::vector<double> tensor_split;  ///< Each device's share (-ts). Empty: as they fit.

  int step_rows = 0;   ///< Tokens in one step (-ub); 0 suits the device.
  int batch_rows = 0;  ///< An upper bound on that (-b); 0 means none.
  /// Everything but `limits` and which ops a stage runs in what way.
  StageOptions stage;

  bool tune =
      true;  ///< Use each device's profile, after a race if it has none (--no-tune clears it).
  TunedPicks tuned;  ///< What that has found.
};

struct StagePlan {
  const Device* device = nullptr;
  OpRange ops;
  std::vector<int> absent;  ///< See StageOptions.
  std::vector<int> streamed;
  std::vector<int> cached;
  int expert_slots = 0;
  /// It has only the program's first few ops, and they only look up rows for a later stage.
  bool only_looks_up = false;
  MemoryUse memory;
  std::uint64_t free_bytes = 0;  ///< On the device, before loading.
};

/// Consecutive ops that one stage runs.
struct StageRange {
  int stage = 0;
  OpRange ops;
};

/// The way through the stages that batches of at least `min_rows` take.
struct StageRoute {
  int min_rows = 0;
  std::vector<StageRange> ranges;
};

/// A program cut into stages that fit their devices.
struct Placement {
  const Device* host = nullptr;  ///< The CPU, whether or not it has a stage.
  /// At most one for each device, in the order of their layers.
  std::vector<StagePlan> stages;
  /// By rising `min_rows`. The first, for any batch, runs each op where its weights are.
  std::vector<StageRoute> routes;
  StageOptions options;
  TunedPicks tuned;
  int step_rows = 0;  ///< As asked for or tuned; the limits may be lower.
  /// Where it falls short of what the options asked for, and why.
  std::vector<std::string> warnings;
  /// If not null, a slower one that pins less memory and so may load where this cannot.
  std::shared_ptr<const Placement> fallback;

  [[nodiscard]] StageOptions options_for(const StagePlan& stage) const;
  [[nodiscard]] const StageRoute& route_for(std::int64_t rows) const;

  /// All but one that only looks up rows, which takes next to no time.
  [[nodiscard]] std::span<const StagePlan> working_stages() const {
    return std::span(stages).subspan(!stages.empty() && stages.front().only_looks_up ? 1 : 0);
  }
  [[nodiscard]] bool uses_gpu() const;
  /// For people: "CUDA0", or "CPU (4 layers, experts of 9) + CUDA0 (28 layers)".
  [[nodiscard]] std::string describe(const Program& program) const;
};

/// The tokens in one step that `options` ask for on a CPU or a GPU.
int step_rows(const EngineOptions& options, bool gpu);
/// The same on one device, which may prefer shorter steps than its kind.
int step_rows(const EngineOptions& options, const DeviceInfo& device);

/// Places a program on `host` and the `targets` that it may offload to, without allocating. Throws
/// ResourceError, with the bytes needed and free and what would fit, if it does not fit.
Placement place(const Program& program, const Device& host, std::span<const Device* const> targets,
                const EngineOptions& options, const Capacity& capacity);

/// Places a program that serves a language model on the first of `targets`, if that has room for
/// it, and otherwise on `host` with a warning that calls it `name`. The language model's `options`
/// give it only their threads, tuning and ways of holding weights. A step has
/// `Capacity::least_rows`.
Placement place_beside(const Program& program, std::string_view name, const Device& host,
                       std::span<const Device* const> targets, const EngineOptions& options,
                       const std::function<Capacity(bool on_gpu)>& capacity_on);

/// The devices that `options` name, or else this machine's CUDA cards.
std::vector<const Device*> find_targets(DeviceRegistry& registry, const EngineOptions& options);

/// `tuner::choose_targets`, with a race unless the options forbid it.
std::vector<const Device*> choose_devices(const Program& program, DeviceRegistry& registry,
                                          const EngineOptions& options);

/// Places a program, tunes it, gives it what spare memory there is, and logs the plan.
Placement settle(const Program& program, const Device& host, std::span<const Device* const> targets,
                 const EngineOptions& options, const Capacity& capacity);

/// Settles a program on the CPU and `choose_devices`.
Placement place(const Program& program, DeviceRegistry& registry, const EngineOptions& options,
                const Capacity& capacity);

}  // namespace kamerton
