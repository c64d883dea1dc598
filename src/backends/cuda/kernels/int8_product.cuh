#pragma once

#include "backends/cuda/kernels/coded_tile.cuh"
#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/exact_math.h"
#include "backends/cuda/kernels/operand.cuh"

/// The arithmetic of matmul_int8.cu and matmul_int8_large.cu. A warp multiplies `Fragments` x 16
/// rows, whose values widen in registers, by `Groups` x 8 tokens of an Int8Layout.
///
/// Each block of 32 columns has its own scales, so the cost lies in scaling the integer sums, which
/// takes two multiply-adds for each. They start from the bits of 1.5 * 2^23, which makes them
/// floats without a conversion, and the one that applies the weight's scale also takes that
/// constant out again. Weights' offsets stay out of that loop: they are one product of halves for a
/// whole tile.
///
/// A card without tensor cores for bytes gets the same sums from dot products. A lane then widens
/// all of its rows' values, and reads all of its tokens'.
namespace kamerton::cuda {

enum class ByteUnit { tensor_cores, dot_products };

/// A block's bytes for each of two rows or tokens, in halves.
struct WholeBlocks {
  uint4 halves[2][2];
};

/// A fragment's block of 32 columns.
template <typename Block, ByteUnit Unit>
class BlockWeights {
  using Layout = Tile<Block>;
  static constexpr int parts = Layout::groups_per_block;
  static constexpr bool dots_by_lane = Unit == ByteUnit::dot_products;

 public:
  BlockWeights() = default;
  /// `rows` are the lane's two.
  __device__ BlockWeights(const Quad<Block> (&rows)[2], int block) {
    if constexpr (dots_by_lane) {
      values_ = {{{rows[0].values(block, 0), rows[0].values(block, 1)},
                  {rows[1].values(block, 0), rows[1].values(block, 1)}}};
    } else {
      const int word = lane_index() % 4;
      values_ = {rows[0].values(block, 0, word), rows[1].values(block, 0, word),
                 rows[0].values(block, 1, word), rows[1].values(block, 1, word)};
    }
#pragma unroll
    for (int i = 0; i < 2 * parts; ++i) {
      steps_[i / parts][i % parts] = rows[i / parts].step(block * parts + i % parts) * Layout::unit;
      offsets_[i / parts][i % parts] = rows[i / parts].offset(block * parts + i % parts);
    }
  }

  /// `scales` are those of the lane's two tokens.
  template <typename Inputs>
  __device__ void multiply(float (&sums)[4], const Inputs& inputs, float2 scales) const {
    const int origin = __float_as_int(rounding_origin);
    int dots[parts][4];
    int input_sums[parts][4] = {};
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      dots[part][0] = dots[part][1] = dots[part][2] = dots[part][3] = origin;
      add_part(part, inputs, dots[part], input_sums[part]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float dot =
          weigh(steps_[i / 2], __int_as_float(dots[0][i]), __int_as_float(dots[parts - 1][i]));
#pragma unroll
      for (int part = 0; has_half_offsets && part < parts; ++part) {
        dot += offsets_[i / 2][part] * static_cast<float>(input_sums[part][i % 2]);
      }
      sums[i] += dot * (i % 2 == 0 ? scales.x : scales.y);
    }
  }

 private:
  /// The operand has only the sums of whole blocks, so those of halves are made here.
  static constexpr bool has_half_offsets = Block::has_offset && parts == 2;

  /// `inputs` are the lane's words of the block's halves.
  __device__ void add_part(int part, uint2 inputs, int (&dots)[4], int (&input_sums)[4]) const {
    const uint32_t half = part == 0 ? inputs.x : inputs.y;
    if constexpr (parts == 1) {
      multiply_bytes<Layout::is_signed>(dots, values_, inputs.x, inputs.y);
    } else {
      multiply_bytes<Layout::is_signed>(dots, word_of(values_, 2 * part),
                                        word_of(values_, 2 * part + 1), half);
    }
    if constexpr (has_half_offsets) {
      multiply_bytes<true>(input_sums, byte_ones, byte_ones, half);
    }
  }

  __device__ void add_part(int part, const WholeBlocks& inputs, int (&dots)[4],
                           int (&input_sums)[4]) const {
    constexpr int words = 8 / parts;
#pragma unroll
    for (int word = part * words; word < (part + 1) * words; ++word) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t x = word_of(inputs.halves[i % 2][word / 4], word % 4);
        dots[i] = dot_bytes<Layout::is_signed>(word_of(values_.halves[i / 2][word / 4], word % 4),
                                               x, dots[i]);
        if (has_half_offsets && i < 2) {
          input_sums[i] = dot_bytes<true>(byte_ones, x, input_sums[i]);
        }
      }
    }
  }

  __device__ static float weigh(const float (&steps)[parts], float first, float second) {
    if constexpr (parts == 1) {
      return scale_biased(first, rounding_origin, steps[0]);
    } else if constexpr (Layout::unit < 1) {
      // This rounds by half a unit of the second sum, which widened values make thousands large.
      return fmaf(second, steps[1],
                  fmaf(first, steps[0], -rounding_origin * (steps[0] + steps[1])));
    } else {
      return fmaf(second - rounding_origin, steps[1],
                  scale_biased(first, rounding_origin, steps[0]));
    }
  }

  std::conditional_t<dots_by_lane, WholeBlocks, uint4> values_;
  float steps_[2][parts];
  float offsets_[2][parts];
};

/// A warp's rows of one quad. It reads their scales when it is made.
template <typename Block, int Fragments, ByteUnit Unit = ByteUnit::tensor_cores>
class QuadWeights {
 public:
  /// `tiles` has the band's slots side by side.
  template <int Tiles>
  __device__ QuadWeights(const Band<Tiles>& band, const std::byte* tiles, int first_fragment,
                         int quad) {
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) {
      const int fragment = first_fragment + i / 2;
      rows_[i / 2][i % 2] = Quad<Block>(tiles + band.slot(fragment, i % 2) * Tile<Block>::bytes,
                                        band.row(fragment, i % 2), quad);
    }
  }

  /// `inputs` is this quad of the first group, and the others follow `GroupBytes` apart. It can be
  /// called once.
  template <int GroupBytes, int Groups>
  __device__ void multiply(float (&sums)[Fragments][Groups][4], const std::byte* inputs) {
    // Two blocks' weights with two scales each would leave no registers for products in flight.
    constexpr bool singly =
        Unit == ByteUnit::dot_products || (Groups > 4 && Tile<Block>::groups_per_block == 2);
    constexpr int stride = singly ? 1 : 2;
    const auto multiply_some = [&](int block, int input_block) {
      if constexpr (singly) {
        multiply_block<GroupBytes>(sums, block, inputs, input_block);
      } else {
        multiply_pair<GroupBytes>(sums, block, inputs, input_block);
      }
    };
    if constexpr (Groups > 4) {
      // Unrolled, it would not stay in the instruction cache.
#pragma unroll 1
      for (int block = 0; block < quad_blocks; block += stride) {
        multiply_some(0, block);
#pragma unroll
        for (int i = 0; i < 2 * Fragments; ++i) {
          rows_[i / 2][i % 2].template skip<stride>();
        }
      }
    } else {
#pragma unroll
      for (int block = 0; block < quad_blocks; block += stride) {
        multiply_some(block, block);
      }
    }
  }

 private:
  template <int GroupBytes, int Groups>
  __device__ __forceinline__ void multiply_block(float (&sums)[Fragments][Groups][4], int block,
                                                 const std::byte* inputs, int input_block) const {
    BlockWeights<Block, Unit> weights[Fragments];
#pragma unroll
    for (int fragment = 0; fragment < Fragments; ++fragment) {
      weights[fragment] = {rows_[fragment], block};
    }
    const int lane = lane_index();
    const int token = lane % 4 * 2;
    const auto multiply_group = [&](int group, const auto& x) {
      const float2 scales =
          at<float2>(inputs + Int8Layout::scale_offset(input_block, token), group * GroupBytes);
#pragma unroll
      for (int fragment = 0; fragment < Fragments; ++fragment) {
        weights[fragment].multiply(sums[fragment][group], x, scales);
      }
    };
    if constexpr (Unit == ByteUnit::dot_products) {
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        WholeBlocks x;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          x.halves[i / 2][i % 2] =
              at<uint4>(inputs + group * GroupBytes,
                        Int8Layout::chunk_offset(token + i / 2, 2 * input_block + i % 2));
        }
        multiply_group(group, x);
      }
    } else {
      // A load takes two groups.
      const std::byte* values = inputs + lane / 16 * GroupBytes +
                                Int8Layout::chunk_offset(lane % 8, 2 * input_block + lane / 8 % 2);
#pragma unroll
      for (int group = 0; group < Groups; group += 2) {
        const uint4 x = load_matrices(values + group * GroupBytes);
        multiply_group(group, uint2{x.x, x.y});
        multiply_group(group + 1, uint2{x.z, x.w});
      }
    }
  }

  template <int GroupBytes, int Groups>
  __device__ __forceinline__ void multiply_pair(float (&sums)[Fragments][Groups][4],
                                                int first_block, const std::byte* inputs,
                                                int input_block) const {
    BlockWeights<Block, Unit> weights[Fragments][2];
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) {
      weights[i / 2][i % 2] = {rows_[i / 2], first_block + i % 2};
    }
    const std::byte* values =
        inputs + Int8Layout::chunk_offset(lane_index() % 8, 2 * input_block + lane_index() / 8);
    const std::byte* scales = inputs + Int8Layout::scale_offset(input_block, lane_index() % 4 * 2);
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const uint4 x = load_matrices(values + group * GroupBytes);
      const float4 both = at<float4>(scales, group * GroupBytes);
#pragma unroll
      for (int fragment = 0; fragment < Fragments; ++fragment) {
        weights[fragment][0].multiply(sums[fragment][group], uint2{x.x, x.y}, {both.x, both.y});
        weights[fragment][1].multiply(sums[fragment][group], uint2{x.z, x.w}, {both.z, both.w});
      }
    }
  }

  Quad<Block> rows_[Fragments][2];
};

/// Adds a whole tile's offsets, if it has one for each block. `inputs` is its first quad.
template <typename Block, int GroupBytes, int Tiles, int Fragments, int Groups>
__device__ __forceinline__ void add_offsets(float (&sums)[Fragments][Groups][4],
                                            const Band<Tiles>& band, const std::byte* tiles,
                                            int first_fragment, const std::byte* inputs) {
  if constexpr (Block::has_offset && Tile<Block>::groups_per_block == 1) {
    const int pair = lane_index() % 4;
    uint32_t offsets[Fragments][2];  // Halves, for two of the tile's blocks.
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) {
      const int fragment = first_fragment + i / 2;
      const Quad<Block> quad(tiles + band.slot(fragment, i % 2) * Tile<Block>::bytes,
                             band.row(fragment, i % 2), pair / 2);
      offsets[i / 2][i % 2] = as_word(quad.offsets(pair % 2));
    }
#pragma unroll
    for (int i = 0; i < Groups * Fragments; ++i) {
      const auto& [upper, lower] = offsets[i % Fragments];
      const uint32_t block_sums =
          at<uint32_t>(inputs + i / Fragments * GroupBytes, Int8Layout::sums + lane_index() * 4);
      multiply_halves(sums[i % Fragments][i / Fragments], upper, lower, block_sums);
    }
  }
}

/// The kernel for shapes of `large_int8_rows`.
std::span<const BlockShape> large_int8_shapes();
bool large_int8_suits(const Hardware& hardware, BlockShape shape, int tile_bytes);
void multiply_int8_large(Stream& stream, const Hardware& hardware, BlockShape shape,
                         const Operand& operand, const Product& product);

}  // namespace kamerton::cuda
