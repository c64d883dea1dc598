#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton {

/// A decision whose best answer depends on the device: a kernel variant, a tile size, a crossover
/// point. Every candidate computes the same thing.
struct Choice {
  std::string name;  ///< Prefixed by its back end: "cpu.isa".
  std::string description;
  /// Those that this device can run. The first is the untuned default, which is always sound.
  std::vector<std::string> candidates;
};

/// The candidates picked for some choices. The others keep their defaults.
class Picks {
 public:
  using Map = std::map<std::string, std::string, std::less<>>;

  void set(std::string name, std::string candidate);
  /// Takes "name=candidate". Throws ArgumentError.
  void parse(std::string_view assignment);

  /// The candidate picked for `choice`. Throws ArgumentError, listing the candidates, if the pick
  /// is not among them.
  [[nodiscard]] std::string get(const Choice& choice) const;
  /// The same, for a choice whose candidates are whole numbers.
  [[nodiscard]] int get_number(const Choice& choice) const;

  [[nodiscard]] const Map& all() const { return picks_; }

 private:
  Map picks_;
};

}  // namespace kamerton
