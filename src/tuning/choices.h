#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kamerton {

/// The work that a choice matters for, and so is raced on.
enum class Course {
  none,  ///< It is only ever forced.
  decode,
  long_decode,  ///< With thousands of tokens in the cache.
  small_batches,
  prompt,
  long_prompt,  ///< Several steps' worth.
};

/// A decision whose best answer depends on the device: a kernel variant, a tile size, a crossover
/// point. Every candidate computes the same thing.
struct Choice {
  std::string name;  ///< Prefixed by its back end: "cpu.isa".
  std::string description;
  /// Those that this device can run. The first is the untuned default, which is always sound.
  std::vector<std::string> candidates;
  Course course = Course::none;
  /// Its candidates seldom win or are slow to prepare, so only a thorough race tries them.
  bool long_shot = false;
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
  [[nodiscard]] Picks overridden_by(const Picks& others) const;
  /// "name=candidate name=candidate".
  [[nodiscard]] std::string describe() const;

 private:
  Map picks_;
};

}  // namespace kamerton
