#pragma once

#include <cstdint>

#include "backends/backend.h"

namespace kamerton {

/// Counts over some batches, from which their work follows.
struct Tally {
  std::int64_t steps = 0;
  std::int64_t steps_with_outputs = 0;
  std::int64_t rows = 0;
  std::int64_t outputs = 0;
  std::int64_t positions_read = 0;  ///< Cache positions, once per segment.
  std::int64_t scores = 0;          ///< Pairs of a row and a position that it attends to.

  void add(const Batch& batch);
};

/// The least that any implementation must do: read each weight and each cached position once a
/// step, and multiply and add, which count as two operations.
struct Work {
  double bytes = 0;
  double operations = 0;

  Work& operator+=(const Work& other);
};

Work work_of(const Program& program, OpRange ops, CacheFormats cache, const Tally& tally);

}  // namespace kamerton
