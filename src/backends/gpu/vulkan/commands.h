#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "backends/gpu/vulkan/command.h"
#include "backends/gpu/vulkan/memory.h"
#include "backends/gpu/vulkan/shader.h"

namespace kamerton::gpu::vulkan {

/// What a Function's handle points at: a kernel, and the arguments that it was last given.
struct Call {
  Signature signature;
  Command command;
  std::array<std::uint32_t, Signature::most> ends{};  ///< Of each argument, in bytes.
};

std::unique_ptr<Commands> create_commands(Connection& connection, Allocator& allocator);

}  // namespace kamerton::gpu::vulkan
