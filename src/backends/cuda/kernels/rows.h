#pragma once

#include "backends/cuda/kernels/mixers.h"

/// The kernels behind Hadamard, Mix and Spread.
namespace kamerton::cuda {

struct HadamardLayer {
  static constexpr int largest_block = 8192;

  const float* input = nullptr;
  float* output = nullptr;
  int width = 0;
  int block = 0;
  const int* sources = nullptr;   ///< Null if each element stays in its place.
  const float* before = nullptr;  ///< Times the norm's weights.
  const float* after = nullptr;   ///< Over the square root of `block`.
  bool normalized = false;
  float epsilon = 0;
};

struct MixLayer {
  const float* input = nullptr;
  const float* gates = nullptr;
  float* output = nullptr;
  int width = 0;
  int streams = 0;
};

struct SpreadLayer {
  enum class Shares { equal, learned, matched };

  const float* input = nullptr;
  float* output = nullptr;
  int width = 0;
  int streams = 0;
  bool accumulates = false;
  Shares shares = Shares::equal;
  const float* source = nullptr;   ///< Or the queries.
  const float* weights = nullptr;  ///< Or the keys.
};

void map_rows(Stream& stream, const HadamardLayer& layer, int rows, const ChainLink& link);
void map_rows(Stream& stream, const MixLayer& layer, int rows, const ChainLink& link);
void map_rows(Stream& stream, const SpreadLayer& layer, int rows, const ChainLink& link);

}  // namespace kamerton::cuda
