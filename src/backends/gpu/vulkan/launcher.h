#pragma once

#include <vector>

#include "backends/gpu/device.h"

namespace kamerton::gpu::vulkan {

/// Every driver's devices that can run the kernels, GPUs first. Throws DeviceError if there are
/// none.
std::vector<Offer> find_offers();

}  // namespace kamerton::gpu::vulkan
