#include "backends/cpu/system/power.h"

#include <fstream>
#include <string>

namespace kamerton::cpu {
namespace {

namespace fs = std::filesystem;

std::string read_word(const fs::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

/// Linux counts in millionths of a joule or a watt.
EnergyMeter::Sensor sensor(const fs::path& path) {
  return [path]() -> std::optional<double> {
    double millionths = 0;
    return std::ifstream(path) >> millionths ? std::optional(millionths / 1e6) : std::nullopt;
  };
}

bool add_rapl(EnergyMeter& meter, const fs::path& root) {
  bool found = false;
  std::error_code absent;
  for (const fs::path& zone : fs::directory_iterator(root / "sys/class/powercap", absent)) {
    // The other zones are parts of a package, or the same package by another route.
    if (zone.filename().string().starts_with("intel-rapl:") &&
        read_word(zone / "name").starts_with("package")) {
      const double range = sensor(zone / "max_energy_range_uj")().value_or(0);
      found |= meter.add_counter(sensor(zone / "energy_uj"), range);
    }
  }
  return found;
}

bool add_hwmon(EnergyMeter& meter, const fs::path& root) {
  bool found = false;
  std::error_code absent;
  for (const fs::path& chip : fs::directory_iterator(root / "sys/class/hwmon", absent)) {
    const std::string driver = read_word(chip / "name");
    if (driver == "zenpower" || driver == "fam15h_power") {
      found |= meter.add_gauge(sensor(chip / "power1_input"));
      meter.add_gauge(sensor(chip / "power2_input"));
    }
    for (int index = 1; driver == "amd_energy" || driver == "zenergy"; ++index) {
      const std::string stem = (chip / "energy").string() + std::to_string(index);
      const std::string label = read_word(stem + "_label");
      if (label.empty()) {
        break;
      }
      found |= label.starts_with("Esocket") && meter.add_counter(sensor(stem + "_input"));
    }
  }
  return found;
}

}  // namespace

std::unique_ptr<EnergyMeter> open_energy_meter(const fs::path& root) {
  auto meter = std::make_unique<EnergyMeter>();
  return add_rapl(*meter, root) || add_hwmon(*meter, root) ? std::move(meter) : nullptr;
}

}  // namespace kamerton::cpu
