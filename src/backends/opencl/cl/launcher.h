#pragma once

#include <vector>

#include "backends/opencl/device.h"

namespace kamerton::opencl::cl {

/// One for each device that OpenCL reaches. Throws DeviceError, with the reason and the remedy, if
/// there are none.
std::vector<Offer> find_offers();

}  // namespace kamerton::opencl::cl
