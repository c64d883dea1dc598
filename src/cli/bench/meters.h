#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"

/// What `bench` measures besides time.
namespace kamerton::cli {

/// Watches memory from its construction, which should come just before the weights load.
class MemoryMeter {
 public:
  explicit MemoryMeter(const Placement& placement);

  /// The process's peak resident memory.
  [[nodiscard]] static std::uint64_t host_peak();
  /// How far the GPUs' free memory has fallen.
  [[nodiscard]] std::uint64_t device_use() const;

 private:
  [[nodiscard]] std::uint64_t device_free() const;

  std::vector<const Device*> gpus_;
  std::uint64_t free_at_start_ = 0;
};

/// The power of all a placement's devices together.
class PowerMeter {
 public:
  explicit PowerMeter(const Placement& placement);

  /// False unless every device has a sensor.
  [[nodiscard]] bool works() const { return !meters_.empty(); }
  /// The mean since the last call.
  std::optional<double> take_watts();

 private:
  std::vector<std::unique_ptr<EnergyMeter>> meters_;
};

/// A Markdown table of `op_seconds`, with the ops that play one role in every layer summed.
std::string format_profile(const Engine& engine, std::span<const double> op_seconds,
                           const Tally& tally);

}  // namespace kamerton::cli
