#pragma once

#include <cstddef>
#include <string_view>

#include "backends/gpu/kernels/shared.h"
#include "backends/gpu/launcher.h"

namespace kamerton::gpu {

/// A kernel needs so many registers that its work-group does not fit, though a smaller one would.
class GroupSizeError : public CompileError {
 public:
  GroupSizeError(std::string_view cause, int most_lanes)
      : CompileError(cause), most_lanes_(most_lanes) {}

  /// At least `group_lanes`.
  [[nodiscard]] int most_lanes() const { return most_lanes_; }

 private:
  int most_lanes_;
};

constexpr std::size_t lanes_in(const GroupSize& size) {
  return size[0] * size[1] * size[2];
}

/// Throws GroupSizeError if there is room for the smallest work-group, and otherwise CompileError.
[[noreturn]] inline void fail_to_fit(const Traits& device, std::string_view kernel,
                                     std::size_t most_lanes) {
  const std::string cause =
      fmt::format("{} has room for at most {} lanes of {}", device.name, most_lanes, kernel);
  if (most_lanes >= group_lanes) {
    throw GroupSizeError(cause, static_cast<int>(most_lanes));
  }
  throw CompileError(cause);
}

}  // namespace kamerton::gpu
