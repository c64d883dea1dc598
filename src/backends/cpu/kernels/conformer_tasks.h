#pragma once

#include <cstddef>

#include "backends/cpu/kernels/mixer_tasks.h"

/// The part of the kernel table that serves a conformer's ops.
namespace kamerton::cpu {

/// output = left * right + bias, for matrices of floats that need no packing.
struct PlainProductTask {
  StridedRows left;   ///< [rows][depth]
  StridedRows right;  ///< [depth][columns]
  int rows = 0;
  int depth = 0;
  int columns = 0;
  const float* bias = nullptr;  ///< Null for none.
  bool rectifies = false;       ///< A ReLU follows.
  float* output = nullptr;
  std::size_t output_stride = 0;
};

/// One result of a convolution of each channel by itself.
struct ChannelFilterTask {
  const float* const* inputs = nullptr;  ///< Each tap's channels, or null for zeros.
  int taps = 0;
  int channels = 0;
  const float* weights = nullptr;  ///< [tap][channels]
  const float* bias = nullptr;
  float* output = nullptr;
};

struct ConformerKernels {
  void (*multiply_plain)(const PlainProductTask& task) = nullptr;
  void (*filter_channels)(const ChannelFilterTask& task) = nullptr;
  /// Replaces `scores` with the softmax of their sums with `addends`.
  void (*soften_sums)(float* scores, const float* addends, int count) = nullptr;
};

}  // namespace kamerton::cpu
