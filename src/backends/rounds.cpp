#include "backends/rounds.h"

#include <algorithm>

#include "base/error.h"

namespace kamerton {

RoundCutter::RoundCutter(const StageLimits& limits) {
  pieces_.reserve(most_pieces(limits));
  copies_.reserve(limits.states);
  rounds_.reserve(limits.states + 1);
}

std::span<const Round> RoundCutter::cut(const Batch& batch) {
  KAMERTON_ASSERT(batch.snapshots.size() <= copies_.capacity() &&
                  batch.segments.size() + batch.snapshots.size() <= pieces_.capacity());
  pieces_.clear();
  copies_.clear();
  rounds_.clear();
  for (std::ptrdiff_t round = 0;; ++round) {
    const std::size_t first_piece = pieces_.size();
    const std::size_t first_copy = copies_.size();
    for (const Segment& segment : batch.segments) {
      const int past = segment.first_row + segment.rows;
      const std::span own(
          std::ranges::lower_bound(batch.snapshots, segment.first_row, {}, &Snapshot::row),
          std::ranges::lower_bound(batch.snapshots, past, {}, &Snapshot::row));
      if (round > std::ssize(own)) {
        continue;
      }
      const bool copied = round < std::ssize(own);
      const int begin = round == 0 ? segment.first_row : own[round - 1].row + 1;
      const int end = copied ? own[round].row + 1 : past;
      if (begin < end) {
        pieces_.push_back({.first_row = begin,
                           .rows = end - begin,
                           .position = segment.position + begin - segment.first_row,
                           .state = segment.state});
      }
      if (copied) {
        copies_.push_back({.from = segment.state, .to = own[round].state});
      }
    }
    if (pieces_.size() == first_piece) {
      return rounds_;
    }
    rounds_.push_back(
        {std::span(pieces_).subspan(first_piece), std::span(copies_).subspan(first_copy)});
  }
}

}  // namespace kamerton
