#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/gpu/vulkan/memory.h"
#include "backends/gpu/vulkan/pipeline.h"

namespace kamerton::gpu::vulkan {

/// What a Function's handle points at: a kernel, and the arguments that it was last given.
struct Call {
  const Pipeline* pipeline = nullptr;
  std::array<std::byte, argument_bytes> arguments{};
  std::array<std::uint32_t, Signature::most> ends{};  ///< Of each argument, in those bytes.
  std::array<const Allocation*, Signature::most> memories{};
  std::uint32_t count = 0;
};

std::unique_ptr<Commands> create_commands(Connection& connection, Allocator& allocator);

}  // namespace kamerton::gpu::vulkan
