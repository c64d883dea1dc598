#pragma once

#include <vector>

#include "backends/backend.h"

namespace kamerton::gpu {

/// Cuts a step into submissions of bounded work. A GPU that draws a display does so only between
/// them, and the drivers of integrated ones abort or reset on a long one. Decode steps of one shape
/// are cut at the same ops.
class Pacer {
 public:
  Pacer(const Program& program, OpRange ops, bool integrated);

  /// The op's weights come from the host's memory.
  void send_over_bus(int op);

  void start(const Batch& batch);
  /// Counts the next op's work. Returns whether the queue must be flushed before it.
  [[nodiscard]] bool cuts_before(int op, int rows);

 private:
  /// In shares of one submission.
  struct Cost {
    double reading = 0;  ///< All of its weights.
    /// The part of them that one row needs, which is less than 1 for experts.
    double row_share = 1;
    double per_row = 0;
    double per_score = 0;
  };

  int first_op_;
  std::vector<Cost> costs_;
  int depth_ = 0;  ///< The most positions that a row of a prompt attends to.
  double spent_ = 0;
};

}  // namespace kamerton::gpu
