#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"

namespace kamerton::cuda {

/// Creates no context. Throws DeviceError, with the reason and the remedy, if there is no device.
std::vector<std::unique_ptr<Device>> find_devices();

}  // namespace kamerton::cuda
