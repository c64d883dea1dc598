#pragma once

#include <span>

#include "backends/reference/numerics.h"

namespace kamerton::reference {

/// Each takes the rows of one segment, and advances its state, which is in the device-neutral
/// layout. The state is rounded to floats after every token, so chunking changes nothing.
void advance(const ShortConvOp& op, Rows input, Rows output, std::span<float> state, int threads);
void advance(const DeltaNetOp& op, Rows input, Rows output, std::span<float> state, int threads);
void advance(const CarryOp& op, Rows input, Rows output, std::span<float> state, int threads);

}  // namespace kamerton::reference
