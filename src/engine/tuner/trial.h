#pragma once

#include <cstdint>
#include <new>
#include <random>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "base/error.h"

/// What the self-check and the race share: made-up work for a stage, and judging its output.
namespace kamerton::tuner {

/// Consecutive rows of one sequence, with one output if `tokens` are given.
class LoneBatch {
 public:
  /// Cross attention sees the sequence's first `memory` positions, unless that is 0.
  LoneBatch(int position, int rows, std::span<const Token> tokens = {}, int memory = 0,
            Phase phase = Phase::prompt);
  LoneBatch(const LoneBatch&) = delete;
  LoneBatch& operator=(const LoneBatch&) = delete;
  ~LoneBatch() = default;

  /// What it views must outlast the batch.
  void set_adapter_scales(std::span<const float> scales) { segment_.adapter_scales = scales; }
  /// Makes most of its rows an image, or in a decode batch one of them, and gives each a place.
  void add_image();
  [[nodiscard]] const Batch& get() const { return batch_; }

  /// Enough for any such batch of `rows` within `context`.
  static StageLimits limits(int rows, int context);

 private:
  std::vector<PageId> pages_;
  Segment segment_;
  Segment memory_;
  OutputRequest output_;
  MediaRun image_;
  std::vector<Place> places_;
  Batch batch_;
};

/// Returns `work()`. It turns std::bad_alloc into ResourceError, since a model may well fit where
/// the race's extra stages do not.
template <typename Work>
auto within_memory(const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    throw ResourceError("the race ran out of memory; free some, or raise `ulimit -v`");
  }
}

/// Uniform, with a root mean square of 1.
std::vector<float> random_values(std::size_t count, std::minstd_rand& random);

/// The distance between the worst row and its expected values, over their length. It is infinite
/// if a value is not finite.
double worst_row_error(std::span<const float> values, std::span<const float> expected,
                       std::size_t width);

}  // namespace kamerton::tuner
