#include "backends/energy_meter.h"

#include <cmath>
#include <utility>

namespace kamerton {

bool EnergyMeter::add_counter(Sensor joules, double range) {
  const std::optional<double> count = joules();
  if (count) {
    counters_.push_back({std::move(joules), range, *count});
  }
  return count.has_value();
}

bool EnergyMeter::add_gauge(Sensor watts) {
  const bool readable = watts().has_value();
  if (readable) {
    gauges_.push_back(std::move(watts));
  }
  return readable;
}

std::optional<double> EnergyMeter::take_watts() {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> elapsed = now - std::exchange(last_time_, now);
  double watts = 0;
  for (Counter& counter : counters_) {
    const double count = counter.joules().value_or(NAN);
    const double joules = count - std::exchange(counter.last, count);
    watts += (joules < 0 ? joules + counter.range : joules) / elapsed.count();
  }
  for (const Sensor& gauge : gauges_) {
    watts += gauge().value_or(NAN);
  }
  return watts > 0 ? std::optional(watts) : std::nullopt;
}

}  // namespace kamerton
