#pragma once

#include <memory>
#include <vector>

#include "backends/opencl/launcher.h"

namespace kamerton::opencl::cl {

/// One for each device that OpenCL reaches. Throws DeviceError, with the reason and the remedy, if
/// there are none.
std::vector<std::unique_ptr<Launcher>> find_launchers();

}  // namespace kamerton::opencl::cl
