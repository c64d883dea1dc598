#pragma once

#include <string>
#include <vector>

#include "backends/backend.h"

/// What is installed, and why it might not work.
namespace kamerton::cuda {

inline constexpr const char* driver_library = "libcuda.so.1";

/// Throws DeviceError, with the reason and the remedy, unless the driver shows a device.
int count_devices();

/// The driver's file, whose name has its full version.
std::string driver_path();

/// The driver, the runtime and cuBLAS.
std::vector<Fact> describe_libraries();

}  // namespace kamerton::cuda
