#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/table.h"
#include "cli/bench/workload.h"
#include "engine/placement.h"

namespace kamerton::cli {

/// One test's measurements, and what they were taken on.
struct BenchResult {
  std::string model_path;
  std::string model_type;
  const Engine* engine = nullptr;
  const Device* cpu = nullptr;
  EngineOptions options;
  /// The flags that were given several values, and every --set, each with its value here.
  std::vector<std::pair<std::string, std::string>> varied;

  BenchTest test;
  std::vector<double> seconds;  ///< By repetition.
  Work work;                    ///< Of one repetition.
  double limit_seconds = 0;     ///< The same work at the devices' measured rates.
  std::optional<double> watts;  ///< Of the devices in use, if they all have sensors.
  std::uint64_t host_memory = 0;
  std::uint64_t device_memory = 0;
  std::string profile;  ///< Empty, or a Markdown table.

  [[nodiscard]] std::string title() const;
  [[nodiscard]] Row row() const;
};

}  // namespace kamerton::cli
