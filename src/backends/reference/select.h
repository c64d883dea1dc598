#pragma once

#include <span>

#include "program/batch.h"

namespace kamerton::reference {

/// A cap of 0 changes nothing.
void apply_soft_cap(double cap, std::span<float> logits);

/// Changes `logits` in place. The prediction points into them and into `room`.
Prediction select(const Selection& selection, std::span<float> logits,
                  std::span<Candidate, max_candidates> room);

}  // namespace kamerton::reference
