#pragma once

#include "backends/cuda/kernels/primitives.cuh"

namespace kamerton::cuda {

/// Eight consecutive values of a row: the share that a thread converts.
struct Piece {
  float values[8];

  /// For a width that is a multiple of eight. Columns from `width` on read as zero.
  __device__ static Piece load_aligned(const float* row, int column, int width) {
    if (column >= width) {
      return {};
    }
    const float4 low = *reinterpret_cast<const float4*>(row + column);
    const float4 high = *reinterpret_cast<const float4*>(row + column + 4);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ static Piece from_halves(const uint4& halves) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const __half2 pair = as_halves(word_of(halves, i / 2));
      piece.values[i] = i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
    return piece;
  }

  /// For any width.
  __device__ static Piece load(const float* row, int column, int width) {
    if (width % 8 == 0) {
      return load_aligned(row, column, width);
    }
    Piece piece;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      piece.values[i] = column + i < width ? row[column + i] : 0;
    }
    return piece;
  }

  /// Columns from `width` on are left alone.
  __device__ void store(float* row, int column, int width) const {
    if (width % 8 == 0 && column < width) {
      auto* vectors = reinterpret_cast<float4*>(row + column);
      vectors[0] = {values[0], values[1], values[2], values[3]};
      vectors[1] = {values[4], values[5], values[6], values[7]};
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column + i < width) {
        row[column + i] = values[i];
      }
    }
  }

  __device__ float sum() const {
    return ((values[0] + values[1]) + (values[2] + values[3])) +
           ((values[4] + values[5]) + (values[6] + values[7]));
  }

  __device__ float dot(const Piece& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum = fmaf(values[i], other.values[i], sum);
    }
    return sum;
  }

  __device__ float sum_of_squares() const {
    return dot(*this);
  }

  __device__ float largest_magnitude() const {
    float largest = 0;
#pragma unroll
    for (const float value : values) {
      largest = fmaxf(largest, fabsf(value));
    }
    return largest;
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (float& value : values) {
      value *= factor;
    }
  }

  __device__ void add(const Piece& other, float factor) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] += other.values[i] * factor;
    }
  }

  /// A product's epilogue. `bias` is a row, of which this piece starts at `column`, or null.
  __device__ void finish(float factor, const float* bias, int column, int width) {
    const Piece addends = bias != nullptr ? load(bias, column, width) : Piece{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = fmaf(values[i], factor, addends.values[i]);
    }
  }

  __device__ void multiply(const Piece& factors) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] *= factors.values[i];
    }
  }

  __device__ uint4 to_halves(float factor = 1) const {
    return {pack_halves(values[0] * factor, values[1] * factor),
            pack_halves(values[2] * factor, values[3] * factor),
            pack_halves(values[4] * factor, values[5] * factor),
            pack_halves(values[6] * factor, values[7] * factor)};
  }
};

}  // namespace kamerton::cuda
