#pragma once

#include <string>
#include <vector>

#include "backends/backend.h"
#include "backends/cuda/throttling/instructions.h"

/// What is installed, and why it might not work.
namespace kamerton::cuda {

inline constexpr const char* driver_library = "libcuda.so.1";

/// Throws DeviceError, with the reason and the remedy, unless the driver shows a device.
int count_devices();

/// The driver's file, whose name has its full version.
std::string driver_path();

/// The driver, the runtime and cuBLAS.
std::vector<Fact> describe_libraries();

CudaVersions cuda_versions();

/// The cause and the remedy, where those versions cannot replace instructions.
std::string describe_old_driver();

}  // namespace kamerton::cuda
