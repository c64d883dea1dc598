#pragma once

#include <cstdint>

#include "backends/cuda/runtime.h"
#include "program/ops.h"

/// The kernels behind Splice, Gather, Fold and Pointwise.
namespace kamerton::cuda {

struct SpliceLayer {
  const float* source = nullptr;  ///< At its first column.
  int source_width = 0;
  float* output = nullptr;
  int width = 0;
  bool accumulates = false;
};

struct GatherLayer {
  const float* taps = nullptr;
  int tap_count = 0;
  const float* table = nullptr;
  int entries = 0;
  float* output = nullptr;
  int width = 0;
};

struct FoldLayer {
  const float* input = nullptr;
  float* output = nullptr;
  int width = 0;     ///< Of the output.
  int averaged = 0;  ///< Rows side by side are one longer row already, so for those it is 1.
};

struct PointwiseLayer {
  const float* input = nullptr;  ///< At its first column, as is the output.
  int input_pitch = 0;
  float* output = nullptr;
  int output_pitch = 0;
  int width = 0;  ///< Of the output.
  // Any may be null.
  const float* scales = nullptr;
  const float* bias = nullptr;
  const float* low = nullptr;
  const float* high = nullptr;
  bool gated = false;
  Nonlinearity gate = Nonlinearity::silu;
};

/// `sources` are PackedHeader::media_rows.
void splice_rows(Stream& stream, const SpliceLayer& layer, const std::int32_t* sources, int rows);
void gather_rows(Stream& stream, const GatherLayer& layer, int rows);
void fold_rows(Stream& stream, const FoldLayer& layer, int outputs);
void map_rows(Stream& stream, const PointwiseLayer& layer, int rows);

}  // namespace kamerton::cuda
