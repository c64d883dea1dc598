#pragma once

#include <algorithm>
#include <chrono>

namespace kamerton {

/// Decides how many prompt rows may share a step with generating ones, from how long recent steps
/// took, so that a long prompt slows other streams without stalling them.
class PromptPacer {
 public:
  using Seconds = std::chrono::duration<double>;

  /// Text still seems to flow. A device that decodes slowly is allowed two of its steps instead.
  static constexpr std::chrono::milliseconds tolerable_delay{60};

  /// `step_rows` is the most that a step can take.
  explicit PromptPacer(int step_rows)
      : most_rows_(step_rows), least_rows_(std::max(step_rows / least_share, 1)) {}

  [[nodiscard]] int prompt_rows() const {
    const Seconds allowed = std::max<Seconds>(tolerable_delay, 2 * decode_step_);
    return static_cast<int>(std::clamp<double>(allowed / per_row_, least_rows_, most_rows_));
  }

  /// What a prompt's row has lately taken, or 0 if none has been timed.
  [[nodiscard]] Seconds time_per_row() const {
    return per_row_ == Seconds::max() ? Seconds::zero() : per_row_;
  }

  void record(int prompt_rows, Seconds duration) {
    if (prompt_rows == 0) {
      decode_step_ = duration;
    } else if (prompt_rows >= least_rows_) {
      per_row_ = std::max(duration - decode_step_, duration / 2) / prompt_rows;
    }
  }

 private:
  /// Below this share of a step, reading the weights would take more time than the prompt does.
  static constexpr int least_share = 16;

  int most_rows_;
  int least_rows_;
  Seconds decode_step_{};
  Seconds per_row_ = Seconds::max();
};

}  // namespace kamerton
