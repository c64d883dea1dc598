#pragma once

#include "backends/gpu/launcher.h"
#include "backends/gpu/level_zero/driver.h"

namespace kamerton::gpu::level_zero {

ze_device_properties_t properties_of(ze_device_handle_t device);

/// Level Zero has flags where OpenCL has extensions. This names the extensions that they stand for.
Traits traits_of(ze_driver_handle_t driver, ze_device_handle_t device);

}  // namespace kamerton::gpu::level_zero
