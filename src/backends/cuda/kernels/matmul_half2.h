#pragma once

#include <cstddef>

#include "backends/cuda/runtime.h"

/// Products of halves, for cards whose tensor cores are throttled.
namespace kamerton::cuda {

/// Rows of halves, `width` long, which is a multiple of 8.
struct Halves {
  const std::byte* data;
  int rows;
  int width;
};

/// [token][row], with `stride` floats between tokens.
struct Sums {
  float* values;
  int stride;
};

/// The largest input that leaves partial sums far from overflowing a half.
inline constexpr float largest_summed_half = 32;

/// sums[token][row] = weights[row] . inputs[token]
void multiply_half2(Stream& stream, const Halves& weights, const Halves& inputs, Sums sums);

/// Stores rows of halves as `sums`, or adds them. Any width will do.
void widen_partial_sums(Stream& stream, const Halves& partials, bool adds, Sums sums);

}  // namespace kamerton::cuda
