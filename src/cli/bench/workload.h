#pragma once

#include <random>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/sampler.h"

namespace kamerton::cli {

/// One row of a benchmark. Each sequence already holds `depth` tokens when the clock starts.
struct BenchTest {
  int prompt = 0;
  int generated = 0;
  int depth = 0;
  int sequences = 1;
  int drafts = 0;  ///< Verified with each step's token, and all accepted. They count as generated.

  /// "pp512", "tg128 @ d4096", "tg128 @ d256 x8".
  [[nodiscard]] std::string name() const;
  [[nodiscard]] int length() const { return depth + prompt + generated; }
  [[nodiscard]] double timed_tokens() const { return 1.0 * sequences * (prompt + generated); }
};

/// The least that holds any one of the tests.
Capacity capacity_for(std::span<const BenchTest> tests);

/// Runs tests on an engine as `run` would, with the default sampler, on random prompts. It keeps
/// the cache between tests, so that a depth is filled once.
class Workload {
 public:
  explicit Workload(Engine& engine);

  /// Brings the sequences to the test's depth, and clears the engine's tally.
  void prepare(const BenchTest& test);
  /// Runs a prepared test and returns its seconds. Throws DeviceError if logits are not finite.
  double run(const BenchTest& test);

 private:
  std::vector<Token> random_tokens(int count);

  Engine& engine_;
  Sampler sampler_;
  std::minstd_rand random_;
  std::vector<SequenceId> sequences_;
};

}  // namespace kamerton::cli
