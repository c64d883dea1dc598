#pragma once

#include <vector>

#include "backends/gpu/device.h"

namespace kamerton::gpu::level_zero {

/// One for each GPU that Level Zero reaches. Throws DeviceError, with the reason and the remedy, if
/// there are none.
std::vector<Offer> find_offers();

}  // namespace kamerton::gpu::level_zero
