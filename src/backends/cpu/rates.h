#pragma once

#include "backends/cpu/operation.h"

namespace kamerton::cpu {

/// The best of several passes: reading memory on the decode threads, and multiplying bytes on the
/// prefill threads.
DeviceRates measure_rates(const Settings& settings);

}  // namespace kamerton::cpu
