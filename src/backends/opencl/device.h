#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"

namespace kamerton::opencl {

/// Throws DeviceError, with the reason and the remedy, if there are none.
std::vector<std::unique_ptr<Device>> find_devices();

}  // namespace kamerton::opencl
