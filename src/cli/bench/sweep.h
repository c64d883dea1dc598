#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "cli/load_flags.h"

namespace kamerton::cli {

/// One combination of the swept flags' values.
struct SweepPoint {
  LoadSettings settings;
  /// The flags that have several values, and every --set, each with its value here.
  std::vector<std::pair<std::string, std::string>> labels;
};

/// The load flags, each taking a list.
class Sweep {
 public:
  void add_flags(Flags& flags);

  /// The settings that no list changes.
  [[nodiscard]] const LoadSettings& base() const { return base_; }
  /// Every combination. Those in one group can share a loaded engine.
  [[nodiscard]] std::vector<std::vector<SweepPoint>> groups() const;

 private:
  struct Axis {
    std::string name;
    std::function<void(LoadSettings&, const std::string&)> apply;
    bool needs_reload = true;
    bool always_shown = false;
    std::vector<std::string> values;
  };

  void extend(Axis axis);
  [[nodiscard]] std::vector<SweepPoint> expand(SweepPoint start, bool needs_reload) const;

  LoadSettings base_;
  std::vector<Axis> axes_;
};

}  // namespace kamerton::cli
