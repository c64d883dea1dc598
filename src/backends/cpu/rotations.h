#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/operation.h"

namespace kamerton::cpu {

/// The cosines and sines of one Rope for each row of a batch. Layers with equal Ropes share them,
/// so they are worked out once a step.
class Rotations {
 public:
  Rotations(const Rope& rope, int max_rows);

  [[nodiscard]] bool serves(const Rope& rope) const;

  /// Makes them right for the context's batch.
  void update(const Context& context);
  void rotate(int row, float* head) const {
    if (!factors_.empty()) {
      apply(&factors_[2 * rope_.frequencies.size() * row], head);
    }
  }
  /// As at any place, which is slower. `scratch` is as wide as the head.
  void rotate_at(const Place& place, float* head, float* scratch) const;

 private:
  void compute(const Place& place, float* factors) const;
  void apply(const float* factors, float* head) const;

  const Rope& rope_;
  std::vector<std::optional<Place>> places_;  ///< For which each row's factors hold.
  std::vector<int> stale_rows_;
  std::vector<float> factors_;  ///< [row][cosines, sines][pair]
};

}  // namespace kamerton::cpu
