#pragma once

#include <vector>

#include "program/batch.h"

namespace kamerton {

/// Sorts by falling logit, in linear time, and keeps the order of equals. No logit may be NaN. The
/// two vectors may trade their memory.
void radix_sort(std::vector<Candidate>& candidates, std::vector<Candidate>& scratch);

}  // namespace kamerton
