#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tuning/choices.h"

namespace kamerton {

/// One set of picks, ready to run one course.
class Benchmark {
 public:
  Benchmark() = default;
  Benchmark(const Benchmark&) = delete;
  Benchmark& operator=(const Benchmark&) = delete;
  virtual ~Benchmark() = default;

  /// Runs the course once, and returns its seconds.
  virtual double lap() = 0;
};

/// Prepares a benchmark and checks its output. Throws Error, with the reason, if it is wrong or
/// cannot run.
using Track = std::function<std::unique_ptr<Benchmark>(const Picks& picks, Course course)>;

struct RaceRules {
  int laps = 0;       ///< For a candidate that keeps up, if there is time for them.
  double margin = 0;  ///< The share of the time that a candidate must save to take the lead.
  /// A candidate starts only if it is expected to finish within this. The rest keep their defaults.
  std::chrono::duration<double> time_limit{};
  bool long_shots = false;
  std::function<std::chrono::steady_clock::time_point()> now = std::chrono::steady_clock::now;

  static RaceRules quick();
  static RaceRules thorough();
};

/// What became of one candidate.
struct Heat {
  std::string choice;
  std::string candidate;
  double speed = 0;   ///< Against the leader at the time.
  std::string fault;  ///< Why it was dropped, if it was.
};

struct RaceResult {
  Picks picks;  ///< Those that beat a default.
  std::vector<Heat> heats;
  bool repaired = false;  ///< The defaults were wrong.
};

/// Settles the choices that are not forced, one after another. Each candidate takes turns with the
/// leader, so that a machine whose speed drifts is fair to both. If the defaults are wrong, any one
/// change that is right replaces them; throws their error if none is.
RaceResult race(const Track& track, std::span<const Choice> choices, const Picks& forced,
                const RaceRules& rules,
                const std::function<void(const Choice&, int done, int total)>& progress = {});

/// How many times faster the challenger is: the median over laps that they take in turns.
double compare(Benchmark& leader, Benchmark& challenger, int laps);

}  // namespace kamerton
