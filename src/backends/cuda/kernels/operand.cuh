#pragma once

#include "backends/cuda/kernels/piece.cuh"
#include "backends/cuda/kernels/product.h"

/// How activations are laid out for the matrix kernels. Both layouts are what a block wants in
/// shared memory, so a run of tokens gets there by one straight copy.
namespace kamerton::cuda {

/// [column tile][group of 8 tokens][quad]. A quad is 128 bytes for each token, whose 16-byte chunks
/// are permuted by XOR with the token, and then their scales, as [pair of blocks][pair of
/// tokens][block][token]. The first quad ends with each block's sum, as [token][block of the tile]
/// halves.
struct Int8Layout {
  static constexpr int token_bytes = tile_columns / 2;
  static constexpr int scales = 8 * token_bytes;
  static constexpr int sums = scales + 8 * 4 * sizeof(float);
  static constexpr int quad_bytes = sums + 8 * 8 * sizeof(__half);
  static constexpr int group_bytes = 2 * quad_bytes;
  /// A row is scaled so that this is its largest value, and then no sum overflows.
  static constexpr float largest = 1024;

  __device__ static std::byte* group(const Operand& operand, int column_tile, int index) {
    const std::size_t groups = divide_up(operand.tokens, 8);
    return operand.data + (column_tile * groups + index) * group_bytes;
  }
  __device__ static int chunk_offset(int token, int chunk) {
    return token * token_bytes + (chunk ^ token) * 16;
  }
  __device__ static int scale_offset(int block, int token) {
    return scales + (block / 2 * 4 + token / 2) * 16 + block % 2 * 8 + token % 2 * 4;
  }
};

/// [slice of 64 columns][token][128 bytes], in wgmma's 128-byte swizzle. Within 16 columns, the
/// order is the one in which tiles yield their weights: the even ones, then the odd ones.
struct SwizzledLayout {
  static constexpr int slice_columns = 64;
  static constexpr int token_bytes = slice_columns * 2;

  __device__ static std::byte* token(const Operand& operand, int slice, int index) {
    const std::size_t tokens = round_up(operand.tokens, 8);
    return operand.data + (slice * tokens + index) * token_bytes;
  }
};

/// How many blocks of tokens there are. A list is an input, so this awaits it.
__device__ inline int count_token_blocks(const Operand& operand, int block_tokens) {
  if (operand.listed.blocks == nullptr) {
    return divide_up(operand.tokens, block_tokens);
  }
  await_inputs();
  return *operand.listed.count;
}

__device__ inline TokenBlock find_token_block(const Operand& operand, int index, int block_tokens) {
  return operand.listed.blocks != nullptr ? operand.listed.blocks[index]
                                          : TokenBlock{index * block_tokens, operand.tokens, 0};
}

struct QuantizedPiece {
  uint2 bytes;
  float scale;  ///< Of the whole block.
  float sum;    ///< Of the block's values as quantised, which is what weight offsets multiply.
};

__device__ inline int sum_bytes(uint2 bytes) {
  return dot_bytes<true>(byte_ones, bytes.x, dot_bytes<true>(byte_ones, bytes.y, 0));
}

/// Four neighbouring lanes quantise a block of 32. The whole warp must call it.
__device__ inline QuantizedPiece quantize(const Piece& piece) {
  const ByteRounding rounding(lanes_max<4>(piece.largest_magnitude()));
  int rounded[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    rounded[i] = rounding.round(piece.values[i]);
  }
  const uint2 bytes = {pack_bytes(rounded[0], rounded[1], rounded[2], rounded[3]),
                       pack_bytes(rounded[4], rounded[5], rounded[6], rounded[7])};
  const int sum = lanes_sum<4>(sum_bytes(bytes));
  return {bytes, rounding.scale(), rounding.scale() * static_cast<float>(sum)};
}

__device__ inline float rms_factor(const Input& input, float sum_of_squares) {
  if (input.norm_weight == nullptr) {
    return 1;
  }
  return rsqrtf(
      __fadd_rn(__fdividef(sum_of_squares, static_cast<float>(input.width)), input.epsilon));
}

}  // namespace kamerton::cuda
