#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "service/speculation/drafter.h"

/// The arithmetic that decides how many drafts are worth their rows.
namespace kamerton {

/// What a decode batch of each size takes. Times drift together, with the context and the load on
/// the machine, so each size keeps only its ratio to the others.
class BatchCosts {
 public:
  /// So many of a size's first batches are not typical, since the device prepares for it.
  explicit BatchCosts(int warm_ups) : warm_ups_(warm_ups) {}

  void record(int rows, Seconds time);
  /// 0 until a batch has been timed. For a size that has not run lately it is a guess, on the low
  /// side, so that the size is tried if it might pay.
  [[nodiscard]] Seconds of(int rows) const { return unit_ * ratio(rows); }

 private:
  struct Size {
    int runs = 0;
    std::int64_t latest = 0;  ///< The batch that last timed it, or 0.
    double ratio = 0;
  };

  [[nodiscard]] bool known(int rows) const;
  /// From `rows` on, upwards or downwards. 0 if there is none.
  [[nodiscard]] int nearest_known(int rows, int direction) const;
  /// More rows are never really cheaper, so a larger size's ratio bounds it.
  [[nodiscard]] double known_ratio(int rows) const;
  [[nodiscard]] double ratio(int rows) const;

  int warm_ups_;
  std::int64_t batches_ = 0;
  Seconds unit_{};
  std::array<Size, max_decode_rows + 1> sizes_;
};

/// How many drafts each sequence gets, and the tokens a second that are then expected.
struct Allotment {
  std::array<int, max_decode_rows> drafts{};
  double rate = 0;
};

/// Gives up to `spare_rows` rows, beside the `rows` that a batch has anyway, to the likeliest
/// drafts, for as long as that is fastest. Drafting takes `overhead`.
Allotment allot_rows(std::span<const Forecast> forecasts, int rows, int spare_rows,
                     const BatchCosts& costs, Seconds overhead);

}  // namespace kamerton
