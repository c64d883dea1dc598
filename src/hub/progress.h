#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace kamerton::hub {

/// How far one task has come. Each task's last report has `done_bytes == total_bytes`.
struct Progress {
  std::string_view task;  ///< "downloading model.safetensors", "converting to Q8_0".
  std::uint64_t done_bytes = 0;
  std::uint64_t total_bytes = 0;
};

/// Called often, on the caller's thread. It may be empty. To cancel the work, throw from it.
using ProgressCallback = std::function<void(const Progress&)>;

}  // namespace kamerton::hub
