#pragma once

#include "backends/gpu/launcher.h"
#include "backends/gpu/opencl/driver.h"

namespace kamerton::gpu::opencl {

Traits traits_of(cl_device_id device);

}  // namespace kamerton::gpu::opencl
