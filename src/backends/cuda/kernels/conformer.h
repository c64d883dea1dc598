#pragma once

#include "backends/cuda/kernels/batch.h"

namespace kamerton::cuda {

/// A Subsample op.
struct SubsampleLayer {
  static constexpr int most_channels = 256;

  struct Weights {
    const float* weights = nullptr;
    const float* bias = nullptr;
  };

  const float* input = nullptr;
  float* output = nullptr;
  int bins = 0;
  int channels = 0;
  Weights filters[3];
  Weights mixers[2];
};

/// A RelativeAttention op.
struct RelativeAttentionLayer {
  static constexpr int widest_head = 64;

  const float* input = nullptr;
  const float* behind = nullptr;
  const float* ahead = nullptr;
  const float* content_bias = nullptr;
  const float* distance_bias = nullptr;
  float* output = nullptr;
  int heads = 0;
  int width = 0;
  float scale = 1;
};

/// A GluConv op.
struct GluConvLayer {
  const float* input = nullptr;
  const float* weights = nullptr;
  const float* bias = nullptr;
  float* output = nullptr;
  int channels = 0;
  int taps = 0;
};

void subsample_rows(Stream& stream, const SubsampleLayer& layer, int rows);
void attend_by_distance(Stream& stream, const DeviceBatch& batch,
                        const RelativeAttentionLayer& layer);
void convolve_glu(Stream& stream, const DeviceBatch& batch, const GluConvLayer& layer);

}  // namespace kamerton::cuda
