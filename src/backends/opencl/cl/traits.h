#pragma once

#include "backends/opencl/cl/driver.h"
#include "backends/opencl/launcher.h"

namespace kamerton::opencl::cl {

Traits traits_of(cl_device_id device);

}  // namespace kamerton::opencl::cl
