#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/gpu/vulkan/adapter.h"

namespace kamerton::gpu::vulkan {

/// A place in a Block.
struct Location {
  vk::Buffer buffer;
  std::uint64_t serial = 0;
  std::size_t offset = 0;

  bool operator==(const Location&) const = default;
};

/// A launch if it has a pipeline, or else a copy if it has a source, or else a fill with zeros.
struct Command {
  vk::Pipeline pipeline;
  Grid grid;
  /// A launch's push constants. A copy has only the addresses of its buffers here.
  std::array<std::uint64_t, argument_bytes / sizeof(std::uint64_t)> arguments{};
  std::uint32_t used_bytes = 0;
  /// A bit for each of those words that is the address of a buffer which it reads, or writes.
  std::uint32_t reads = 0;
  std::uint32_t writes = 0;
  bool beside = false;  ///< See Queue::allow_overlap.
  Location source;
  Location target;
  std::size_t bytes = 0;

  bool operator==(const Command&) const = default;
};

/// Commands that may run at the same time.
using Wave = std::vector<const Command*>;

/// Puts each command in the first wave after those that it must follow: the earlier commands that
/// write a buffer which it uses, or use one which it writes.
std::vector<Wave> schedule(std::span<const Command> commands);

}  // namespace kamerton::gpu::vulkan
