#pragma once

#include <vector>

#include "program/batch.h"

namespace kamerton {

/// The whole sequence from which a tower makes one span. Each of the span's tokens is an output.
struct TowerInput {
  int rows = 0;
  std::vector<std::vector<float>> inputs;  ///< The rows of each of EntryPoint::inputs.
  std::vector<Place> places;               ///< Empty, or one for each row.
};

}  // namespace kamerton
