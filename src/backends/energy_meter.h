#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <vector>

namespace kamerton {

/// Sums a device's sensors. They update a few times a second, so read it over longer than that.
class EnergyMeter {
 public:
  /// Returns nothing if it cannot be read.
  using Sensor = std::function<std::optional<double>()>;

  /// Adds a count of joules, which returns to zero at `range` if that is given. Returns false, and
  /// adds nothing, if it cannot be read now.
  bool add_counter(Sensor joules, double range = 0);
  /// The same for a reading in watts, which is taken to have held since the last call.
  bool add_gauge(Sensor watts);

  /// The mean power since the last call, or nothing if a sensor has failed.
  std::optional<double> take_watts();

 private:
  struct Counter {
    Sensor joules;
    double range;
    double last;
  };

  std::vector<Counter> counters_;
  std::vector<Sensor> gauges_;
  std::chrono::steady_clock::time_point last_time_ = std::chrono::steady_clock::now();
};

}  // namespace kamerton
