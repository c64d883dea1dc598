#pragma once

#include <vector>

#include "backends/gpu/device.h"

namespace kamerton::gpu::opencl {

/// One for each device that OpenCL reaches. Throws DeviceError, with the reason and the remedy, if
/// there are none.
std::vector<Offer> find_offers();

}  // namespace kamerton::gpu::opencl
