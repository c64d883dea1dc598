#include "cli/bench/sweep.h"

#include <algorithm>

#include "base/error.h"
#include "cli/values.h"

namespace kamerton::cli {
namespace {

constexpr std::size_t max_points = 4096;

}  // namespace

void Sweep::add_flags(Flags& flags) {
  flags.section("Devices and memory (a list runs every value)");
  for (const LoadFlag& flag : load_flags()) {
    flags.add(flag.syntax, [this, &flag](const std::string& list) {
      const std::string name = split(flag.syntax.names, ",").front();
      extend(
          {.name = name.substr(name.find_first_not_of('-')),
           .apply = flag.apply,
           .needs_reload = flag.needs_reload,
           .values = flag.syntax.placeholder == "N" ? expand_number_list(list) : split(list, ",")});
    });
  }
  flags.add({"--set", "NAME=VALUES", "Force one of the choices that `kamerton devices` lists"},
            [this](const std::string& assignment) {
              Picks picks;
              picks.parse(assignment);
              const auto& pick = *picks.all().begin();
              extend({.name = pick.first,
                      .apply =
                          [name = pick.first](LoadSettings& settings, const std::string& value) {
                            settings.engine.stage.picks.set(name, value);
                          },
                      .always_shown = true,
                      .values = split(pick.second, ",")});
            });
  add_load_switches(flags, base_);
}

std::vector<std::vector<SweepPoint>> Sweep::groups() const {
  std::vector<std::vector<SweepPoint>> groups;
  for (SweepPoint& point : expand({.settings = base_}, true)) {
    groups.push_back(expand(std::move(point), false));
  }
  return groups;
}

void Sweep::extend(Axis axis) {
  // A bad value is reported now, not after the values before it have run.
  LoadSettings trial;
  for (const std::string& value : axis.values) {
    axis.apply(trial, value);
  }
  const auto known = std::ranges::find(axes_, axis.name, &Axis::name);
  if (known == axes_.end()) {
    axes_.push_back(std::move(axis));
  } else {
    known->values.insert(known->values.end(), axis.values.begin(), axis.values.end());
  }
  std::size_t points = 1;
  for (const Axis& each : axes_) {
    points *= each.values.size();
    if (points > max_points) {
      throw ArgumentError("the lists make more than {} combinations; shorten them", max_points);
    }
  }
}

std::vector<SweepPoint> Sweep::expand(SweepPoint start, bool needs_reload) const {
  std::vector<SweepPoint> points{std::move(start)};
  for (const Axis& axis : axes_) {
    if (axis.needs_reload != needs_reload) {
      continue;
    }
    for (const SweepPoint& point : std::exchange(points, {})) {
      for (const std::string& value : axis.values) {
        SweepPoint& next = points.emplace_back(point);
        axis.apply(next.settings, value);
        if (axis.always_shown || axis.values.size() > 1) {
          next.labels.emplace_back(axis.name, value);
        }
      }
    }
  }
  return points;
}

}  // namespace kamerton::cli
