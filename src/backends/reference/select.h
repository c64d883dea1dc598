#pragma once

#include <span>

#include "program/batch.h"

namespace kamerton::reference {

/// Changes `logits` in place. The prediction points into them and into `room`.
Prediction select(const Selection& selection, std::span<float> logits,
                  std::span<Candidate, max_candidates> room);

}  // namespace kamerton::reference
