#pragma once

#include <memory>

#include "backends/backend.h"

namespace kamerton::cuda {

/// Through NVML, which comes with the driver. Null if that is absent or the card has no sensor.
std::unique_ptr<EnergyMeter> open_energy_meter(int device);

}  // namespace kamerton::cuda
