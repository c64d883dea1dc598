#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace kamerton::gpu::vulkan {

// Both take a valid module, as shaderc writes it.

/// Marks all arithmetic as NoContraction, which GLSL can only ask for one variable at a time.
void forbid_contraction(std::vector<std::uint32_t>& spirv);

/// Of the variables in local memory that the code uses, without any padding.
std::size_t count_local_bytes(std::span<const std::uint32_t> spirv);

}  // namespace kamerton::gpu::vulkan
