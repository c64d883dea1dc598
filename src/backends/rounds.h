#pragma once

#include <span>
#include <vector>

#include "backends/backend.h"

namespace kamerton {

/// A recurrent op advances these pieces of segments, and then makes these copies of its state.
struct Round {
  std::span<const Segment> pieces;  ///< In row order, with gaps, and at most one for each segment.
  std::span<const SlotCopy> copies;
};

/// Cuts a batch's segments at its snapshots, for the recurrent ops alone: every other op takes the
/// batch whole, so the weights are still read once. It allocates only when built.
class RoundCutter {
 public:
  explicit RoundCutter(const StageLimits& limits);

  /// The most pieces that a batch within the limits can have.
  static int most_pieces(const StageLimits& limits) { return limits.segments + limits.states; }

  /// The first round has a piece of every segment, and each but the last has a copy. They are valid
  /// until the next call.
  std::span<const Round> cut(const Batch& batch);

 private:
  std::vector<Segment> pieces_;
  std::vector<SlotCopy> copies_;
  std::vector<Round> rounds_;
};

}  // namespace kamerton
