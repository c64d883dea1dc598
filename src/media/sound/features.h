#pragma once

#include <span>
#include <vector>

namespace kamerton {

/// NeMo's features of a recording at 16 kHz, as [frame][band]: the logarithm of its mel spectrum
/// after pre-emphasis, with each band brought to a mean of 0 and a deviation of 1. A frame is
/// centred on every 160th sample from the first on, and the last frame is all zeros.
std::vector<float> conformer_features(std::span<const float> samples, int bands);

}  // namespace kamerton
