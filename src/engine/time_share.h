#pragma once

#include <algorithm>
#include <chrono>

namespace kamerton {

/// Holds a chore to one part in so many of the time that passes. Time that it leaves unused adds up
/// to at most `burst`.
class TimeShare {
 public:
  using Clock = std::chrono::steady_clock;

  explicit TimeShare(int parts, Clock::duration burst = {}) : parts_(parts), burst_(burst) {}

  [[nodiscard]] bool allows(Clock::time_point now) const { return now >= repaid_; }

  /// Records that the chore ran from `start` to `end`.
  void spend(Clock::time_point start, Clock::time_point end) {
    repaid_ = std::max(repaid_, start - burst_ * parts_) + (end - start) * parts_;
  }

 private:
  int parts_;
  Clock::duration burst_;
  Clock::time_point repaid_ = Clock::time_point::min();
};

}  // namespace kamerton
