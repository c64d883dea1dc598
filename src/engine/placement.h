#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "backends/registry/registry.h"

namespace kamerton {

/// The most that an engine will be asked to hold. Devices allocate for it, so keep it tight.
struct Capacity {
  int context = 0;  ///< Tokens in one sequence.
  int sequences = 1;
  int pages = 0;        ///< Shared by all sequences; 0 gives each a full context.
  int outputs = 0;      ///< Predictions in one step; 0 means one per sequence.
  int adjustments = 0;  ///< Logit adjustments for one prediction.
};

/// A value of EngineOptions::gpu_layers that no model reaches.
inline constexpr int all_layers = 999;

/// The user's say in where and how a model runs.
struct EngineOptions {
  /// The devices to offload to (-dev). Empty means any GPU; "CPU" alone means none.
  std::vector<std::string> devices;
  /// How many layers to offload, from the last, the output matrix counting as one (-ngl). Unset
  /// means as many as fit.
  std::optional<int> gpu_layers;
  bool split = true;                 ///< Layers may be spread over several devices (-sm).
  int main_device = 0;               ///< The device to prefer, as an index into the list (-mg).
  std::vector<double> tensor_split;  ///< Each device's share (-ts). Empty: by free memory.

  int step_rows = 0;   ///< Tokens in one step (-ub); 0 suits the device.
  int batch_rows = 0;  ///< An upper bound on that (-b); 0 means none.
  /// Everything but `limits`, which placement works out.
  StageOptions stage;
};

struct StagePlan {
  const Device* device = nullptr;
  OpRange ops;
  MemoryUse memory;
};

/// A program cut into stages that fit their devices.
struct Placement {
  std::vector<StagePlan> stages;
  StageOptions options;

  [[nodiscard]] bool uses_gpu() const;
  /// For people: "CUDA0", or "CPU (4 layers) + CUDA0 (28 layers)".
  [[nodiscard]] std::string describe(const Program& program) const;
};

/// The tokens in one step that `options` ask for on a CPU or a GPU.
int step_rows(const EngineOptions& options, bool gpu);

/// Places a program on `host` and the `targets` that it may offload to, without allocating. Throws
/// ResourceError, with the bytes needed and free, if it does not fit.
Placement place(const Program& program, const Device& host, std::span<const Device* const> targets,
                const EngineOptions& options, const Capacity& capacity);

/// The same, on the devices that `options` name, or else on this machine's GPUs.
Placement place(const Program& program, DeviceRegistry& registry, const EngineOptions& options,
                const Capacity& capacity);

}  // namespace kamerton
