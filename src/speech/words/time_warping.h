#pragma once

#include <vector>

#include "speech/words/cross_attention.h"

namespace kamerton::speech {

/// Aligns the last `rows` tokens of a finished pass with the encoder's first `positions`, by
/// dynamic time warping. Returns the position at which each row starts. A row attends to the token
/// that it predicts, so that is where its own token ends.
std::vector<int> warp_time(const CrossAttention& attention, int rows, int positions, int threads);

}  // namespace kamerton::speech
