#pragma once

#include <filesystem>
#include <memory>

#include "backends/energy_meter.h"

namespace kamerton::cpu {

/// The processor's packages through RAPL, or else through hwmon. Null if neither can be read, as
/// RAPL often cannot but by root. `root` is where /sys is found.
std::unique_ptr<EnergyMeter> open_energy_meter(const std::filesystem::path& root = "/");

}  // namespace kamerton::cpu
