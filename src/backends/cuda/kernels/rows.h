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

/// A Mix op, or the sums that a Spread op's shares come from, or both if they read the same rows.
struct MixLayer {
  static constexpr int most_streams = 8;
  /// A warp adds up the terms of this many columns of every stream.
  static constexpr int part_columns = 32;

  const float* input = nullptr;  ///< Or the queries of MatchedShares.
  const float* gates = nullptr;  ///< Or their keys. Null if nothing needs them.
  float* output = nullptr;       ///< Null with no Mix op.
  int width = 0;
  int streams = 0;
  const float* weights = nullptr;  ///< Null but for LearnedShares.
  float* parts = nullptr;          ///< [row][stream][parts_of(width)], or null with no Spread op.

  static constexpr int parts_of(int width) { return divide_up(width, part_columns); }
};

struct SpreadLayer {
  enum class Shares { equal, learned, matched };

  const float* input = nullptr;
  float* output = nullptr;
  int width = 0;
  int streams = 0;
  bool accumulates = false;
  Shares shares = Shares::equal;
  const float* parts = nullptr;  ///< As in MixLayer.
  FusedNorm norm;                ///< Its stretches are the streams of the output.
};

void transform_rows(Stream& stream, const HadamardLayer& layer, int rows, const ChainLink& link);
void mix_rows(Stream& stream, const MixLayer& layer, int rows, const ChainLink& link);
void spread_rows(Stream& stream, const SpreadLayer& layer, int rows, const ChainLink& link);

}  // namespace kamerton::cuda
