#pragma once

#include "backends/cuda/kernels/matrix.h"
#include "backends/cuda/kernels/primitives.cuh"
#include "formats/quant/all.h"

/// A tile holds 16 rows by 256 columns of a quantised matrix, in exactly as many bytes as the file.
///
/// It is a run of 256-byte planes, each with 16 bytes for every row. So a lane that owns a row (the
/// dp4a kernel) and a lane that owns a word of two rows (the tensor-core kernels) both read without
/// bank conflicts. A row's columns form two quads of four 32-column blocks.
///
///   values  One plane per block. Byte i holds the top four bits of value i in its low nibble and
///           of value i + 16 in its high one. Eight-bit formats have two planes of whole values.
///   extra   The one or two remaining low bits, a plane per quad or per pair of blocks.
///   scales  See the Scales types.
///
/// Values widen into the top of a byte, which takes only masks and keeps the sign of a centred
/// format; the factor of 2^(8 - bits) comes out with the scale.
namespace kamerton::cuda {

inline constexpr int plane_bytes = 16 * tile_rows;
inline constexpr int tile_blocks = tile_columns / 32;
inline constexpr int quad_blocks = 4;

/// `factor * (byte - Zero)` for one byte of a word, exactly, if the factor was a half. Under this
/// exponent the byte is the float 2^15 + byte, which saves extracting and converting it.
template <int Zero>
__device__ float scale_byte(uint32_t bytes, int index, float factor) {
  const float biased = __uint_as_float(__byte_perm(bytes, 0x47000000U, 0x7404 + index * 16));
  return scale_biased(biased, 32768 + Zero, factor);
}

/// The same for bytes 2 * pair and 2 * pair + 1, rounded to halves.
template <int Zero>
__device__ __half2 scale_bytes(uint32_t bytes, int pair, __half factor) {
  const __half2 biased = as_halves(__byte_perm(bytes, 0x64, 0x4140 + pair * 0x202));
  return __hmul2(__hsub2(biased, __float2half2_rn(1024 + Zero)), __half2half2(factor));
}

/// Drops the lowest `Bits` of two words.
template <int Bits>
__device__ void shift_down(uint2& words) {
  words.x = __funnelshift_rc(words.x, words.y, Bits);
  if constexpr (Bits < 32) {
    words.y >>= Bits;
  }
}

// A Scales type gives each group's step and offset as a float, or those of a pair of groups as
// halves. `skip` is as in Quad.

/// Formats of 32-weight blocks: a plane of eight half scales, then one of offsets if it has them.
template <typename Block>
class HalfScales {
 public:
  HalfScales() = default;
  __device__ HalfScales(const std::byte* planes, int row, int quad)
      : steps_(at<uint2>(planes, row * 16 + quad * 8)) {
    if constexpr (Block::has_offset) {
      offsets_ = at<uint2>(planes, plane_bytes + row * 16 + quad * 8);
    }
  }

  __device__ float step(int group) const { return pick(steps_, group); }
  __device__ float offset(int group) const { return pick(offsets_, group); }
  __device__ __half2 steps(int pair) const { return as_halves(pair == 0 ? steps_.x : steps_.y); }
  __device__ __half2 offsets(int pair) const {
    return as_halves(pair == 0 ? offsets_.x : offsets_.y);
  }
  template <int Blocks>
  __device__ void skip() {
    shift_down<16 * Blocks>(steps_);
    shift_down<16 * Blocks>(offsets_);
  }

  __device__ static void store(std::byte* planes, int row, int index,
                               const typename Block::Unpacked& block) {
    at<Half>(planes, row * 16 + index * 2) = block.scale;
    if constexpr (Block::has_offset) {
      at<Half>(planes, plane_bytes + row * 16 + index * 2) = block.offset_scale;
    }
  }

 private:
  __device__ static float pick(uint2 words, int index) {
    const __half2 pair = as_halves(index < 2 ? words.x : words.y);
    return index % 2 == 0 ? __low2float(pair) : __high2float(pair);
  }

  uint2 steps_;
  uint2 offsets_{};
};

/// Eight 6-bit scales and minima in one plane. Word 0 is the two halves. Word 1 + q has a byte per
/// group of quad q: its scale, under the top two bits of its minimum. Word 3 has the minima's low
/// nibbles, quad 0 below quad 1.
template <typename Block>
class SixBitScales {
 public:
  SixBitScales() = default;
  __device__ SixBitScales(const std::byte* planes, int row, int quad) {
    const uint4 words = at<uint4>(planes, row * 16);
    const uint32_t own = quad == 0 ? words.y : words.z;
    factors_ = as_halves(words.x);
    scales_ = own & 0x3F3F3F3FU;
    minima_ = ((words.w >> (4 * quad)) & 0x0F0F0F0FU) | ((own >> 2) & 0x30303030U);
  }

  __device__ float step(int group) const {
    return scale_byte<0>(scales_, group, __low2float(factors_));
  }
  __device__ float offset(int group) const {
    return scale_byte<0>(minima_, group, -__high2float(factors_));
  }
  __device__ __half2 steps(int pair) const {
    return scale_bytes<0>(scales_, pair, __low2half(factors_));
  }
  __device__ __half2 offsets(int pair) const {
    return scale_bytes<0>(minima_, pair, __hneg(__high2half(factors_)));
  }
  template <int Blocks>
  __device__ void skip() {
    scales_ >>= 8 * Blocks;
    minima_ >>= 8 * Blocks;
  }

  __device__ static void store(std::byte* planes, int row, int /*index*/,
                               const typename Block::Unpacked& block) {
    uint32_t words[4] = {block.scale.bits | uint32_t{block.offset_scale.bits} << 16};
#pragma unroll
    for (int group = 0; group < 8; ++group) {
      const uint32_t minimum = -block.group_offsets[group];
      const int shift = group % 4 * 8;
      words[1 + group / 4] |= (block.group_scales[group] | minimum >> 4 << 6) << shift;
      words[3] |= (minimum & 15) << (shift + group / 4 * 4);
    }
    at<uint4>(planes, row * 16) = {words[0], words[1], words[2], words[3]};
  }

 private:
  __half2 factors_;
  uint32_t scales_;
  uint32_t minima_;
};

/// A plane of sixteen signed-byte scales, then one half per row.
template <typename Block>
class ByteScales {
 public:
  ByteScales() = default;
  __device__ ByteScales(const std::byte* planes, int row, int quad)
      : scales_(at<uint2>(planes, row * 16 + quad * 8)),
        factor_(at<__half>(planes, plane_bytes + row * 2)) {}

  __device__ float step(int group) const {
    return scale_byte<128>(biased_scales(group / 4), group % 4, __half2float(factor_));
  }
  __device__ float offset(int /*group*/) const { return 0; }
  __device__ __half2 steps(int pair) const {
    return scale_bytes<128>(biased_scales(pair / 2), pair % 2, factor_);
  }
  template <int Blocks>
  __device__ void skip() {
    shift_down<16 * Blocks>(scales_);
  }

  __device__ static void store(std::byte* planes, int row, int /*index*/,
                               const typename Block::Unpacked& block) {
#pragma unroll
    for (int group = 0; group < 16; ++group) {
      at<std::int8_t>(planes, row * 16 + group) = block.group_scales[group];
    }
    at<Half>(planes, plane_bytes + row * 2) = block.scale;
  }

 private:
  __device__ uint32_t biased_scales(int word) const {
    return (word == 0 ? scales_.x : scales_.y) ^ 0x80808080U;
  }

  uint2 scales_;
  __half factor_;
};

template <typename Block>
struct Tile {
  using Scales = std::conditional_t<
      Block::block_weights == 32, HalfScales<Block>,
      std::conditional_t<Block::has_offset, SixBitScales<Block>, ByteScales<Block>>>;

  static constexpr int bytes = tile_rows * tile_columns / Block::block_weights * sizeof(Block);
  static constexpr bool whole_bytes = Block::bits == 8;
  static constexpr int extra_bits = whole_bytes ? 0 : Block::bits - 4;
  static constexpr int extra_planes = tile_blocks * plane_bytes;
  static constexpr int scale_planes = tile_rows * tile_columns * Block::bits / 8;

  static constexpr bool is_signed = !Block::has_offset;
  /// Whether a value is its nibble, as it stands.
  static constexpr bool plain_nibbles = Block::bits == 4 && !is_signed;
  /// What a widened byte is worth.
  static constexpr float unit = 1.0F / (1 << (8 - Block::bits));
  static constexpr int groups_per_block = 32 / Block::group_weights;

  /// Stores a row's block number `index`.
  __device__ static void store(std::byte* tile, int row, int index, const Block& block);
};

/// One row's 128 columns of a tile. Block and half indices must be known at compile time.
template <typename Block>
class Quad : public Tile<Block>::Scales {
  using Layout = Tile<Block>;

 public:
  Quad() = default;
  __device__ Quad(const std::byte* tile, int row, int quad)
      : Layout::Scales(tile + Layout::scale_planes, row, quad),
        values_(tile + quad * quad_blocks * block_stride + row * 16) {
#pragma unroll
    for (int plane = 0; plane < Layout::extra_bits; ++plane) {
      const int index = quad * Layout::extra_bits + plane;
      extra_[plane] = at<uint4>(tile, Layout::extra_planes + index * plane_bytes + row * 16);
    }
  }

  /// The 16 values of half a block, as widened bytes.
  __device__ uint4 values(int block, int half) const {
    const uint4 stored = at<uint4>(values_, offset_of(block, half));
    return {widen(stored.x, block, half, 0), widen(stored.y, block, half, 1),
            widen(stored.z, block, half, 2), widen(stored.w, block, half, 3)};
  }

  /// With plain nibbles, the first half of a block without the shift that widens it.
  __device__ uint4 low_nibbles(int block) const {
    constexpr uint32_t mask = 0x0F0F0F0FU;
    const uint4 stored = at<uint4>(values_, offset_of(block, 0));
    return {stored.x & mask, stored.y & mask, stored.z & mask, stored.w & mask};
  }

  /// Four values.
  __device__ uint32_t values(int block, int half, int word) const {
    return widen(at<uint32_t>(values_, offset_of(block, half) + word * 4), block, half, word);
  }

  /// The same four as weights, in halves: the first and the third, then the second and the fourth.
  __device__ uint2 weights(int block, int half, int word) const {
    const int group = group_of(block, half);
    const auto own = [&](__half2 pair) {
      return group % 2 == 0 ? __low2half2(pair) : __high2half2(pair);
    };
    const auto convert = [&](int odd) {
      const __half2 value = values_as_halves(block, half, word, odd);
      if constexpr (Block::has_offset) {
        return as_word(__hfma2(value, own(this->steps(group / 2)), own(this->offsets(group / 2))));
      } else {
        return as_word(__hmul2(value, own(this->steps(group / 2))));
      }
    };
    return {convert(0), convert(1)};
  }

  /// Lets a loop take the quad one or two blocks at a time: the next ones become the first.
  template <int Blocks>
  __device__ void skip() {
    Layout::Scales::template skip<Blocks>();
    values_ += Blocks * block_stride;
    constexpr int words = Blocks * Layout::extra_bits;
    static_assert(words % 2 == 0);
    if constexpr (words == 4) {
      extra_[0] = extra_[1];
    } else if constexpr (Layout::extra_bits == 2) {
      extra_[0] = {extra_[0].z, extra_[0].w, extra_[1].x, extra_[1].y};
      extra_[1] = {extra_[1].z, extra_[1].w};
    } else if constexpr (Layout::extra_bits == 1) {
      extra_[0] = {extra_[0].z, extra_[0].w};
    }
  }

  __device__ static constexpr int group_of(int block, int half) {
    return Layout::groups_per_block == 1 ? block : block * 2 + half;
  }

 private:
  static constexpr int block_stride = Layout::whole_bytes ? 2 * plane_bytes : plane_bytes;

  __device__ static constexpr int offset_of(int block, int half) {
    return block * block_stride + (Layout::whole_bytes ? half * plane_bytes : 0);
  }

  /// Values `odd` and `odd + 2` of four. They become the mantissa of a half whose exponent makes it
  /// `base + value + zero`; a nibble gets there straight from where it is stored.
  __device__ __half2 values_as_halves(int block, int half, int word, int odd) const {
    const int shift = Block::bits == 4 ? 4 * half : 8 - Block::bits;
    const uint32_t pattern = 0x00010001U * ((0x6400 - 0x400 * shift) | Block::zero << shift);
    const uint32_t mask = 0x00010001U * ((1 << Block::bits) - 1) << shift;
    const uint32_t bytes = Block::bits == 4
                               ? at<uint32_t>(values_, offset_of(block, half) + word * 4)
                               : values(block, half, word);
    const float base = 1024 >> shift;
    return __hsub2(as_halves(mask_and_flip(bytes >> 8 * odd, mask, pattern)),
                   __float2half2_rn(base + Block::zero));
  }

  __device__ uint32_t widen(uint32_t stored, int block, int half, int word) const {
    if constexpr (Layout::whole_bytes) {
      return stored;
    }
    const uint32_t top = (half == 0 ? stored << 4 : stored) & 0xF0F0F0F0U;
    if constexpr (Layout::extra_bits == 1) {
      const uint32_t bits = word_of(extra_[0], block);
      return top | (__funnelshift_r(bits, bits, half * 4 + word - 3) & 0x08080808U);
    } else if constexpr (Layout::extra_bits == 2) {
      const uint32_t bits = word_of(extra_[block / 2], block % 2 * 2 + half);
      return top | (__funnelshift_r(bits, bits, word * 2 - 2) & 0x0C0C0C0CU);
    }
    return top;
  }

  const std::byte* values_;
  uint4 extra_[2];
};

/// Stores the 32 values of one row's block: the inverse of Quad::values.
template <typename Block>
__device__ void store_values(std::byte* tile, int row, int block, const std::int8_t* values) {
  using Layout = Tile<Block>;
  constexpr int extra_bits = Layout::extra_bits;
  uint32_t words[2][4] = {};
  uint32_t extra[2] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int half = i / 16;
    const int word = i / 4 % 4;
    const int shift = i % 4 * 8;
    const uint32_t value = static_cast<std::uint8_t>(values[i]);
    if constexpr (Layout::whole_bytes) {
      words[half][word] |= value << shift;
    } else {
      words[0][word] |= ((value >> extra_bits) & 15) << (shift + half * 4);
    }
    if constexpr (extra_bits == 1) {
      extra[0] |= (value & 1) << (shift + half * 4 + word);
    } else if constexpr (extra_bits == 2) {
      extra[half] |= (value & 3) << (shift + word * 2);
    }
  }
  constexpr int planes = Layout::whole_bytes ? 2 : 1;
#pragma unroll
  for (int plane = 0; plane < planes; ++plane) {
    at<uint4>(tile, (block * planes + plane) * plane_bytes + row * 16) = {
        words[plane][0], words[plane][1], words[plane][2], words[plane][3]};
  }
#pragma unroll
  for (int part = 0; part < extra_bits; ++part) {
    const int index = block * extra_bits + part;
    at<uint32_t>(tile, Layout::extra_planes + index / 4 * plane_bytes + row * 16 + index % 4 * 4) =
        extra[part];
  }
}

template <typename Block>
__device__ void Tile<Block>::store(std::byte* tile, int row, int index, const Block& block) {
  const typename Block::Unpacked unpacked = block.unpack();
  Scales::store(tile + scale_planes, row, index, unpacked);
#pragma unroll 1
  for (int run = 0; run < Block::block_weights / 32; ++run) {
    store_values<Block>(tile, row, index + run, &unpacked.values[run * 32]);
  }
}

/// Calls `function(Block{})`, for its type alone, with the listed block that holds `format`.
template <typename... Blocks, typename Function>
__device__ __forceinline__ void with_format(quant::FormatList<Blocks...> /*list*/,
                                            WeightFormat format, const Function& function) {
  constexpr bool coded = (quant::CodedFormat<Blocks> || ...);
  const WeightFormat held = coded ? quant::held_format(format) : format;
  (void)((held == Blocks::format && (function(Blocks{}), true)) || ...);
}

/// Eight consecutive weights of a float matrix.
template <typename Block>
__device__ inline void load_floats(const Block* weights, float (&values)[8]) {
  const auto* vectors = reinterpret_cast<const uint4*>(weights);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if constexpr (Block::format == WeightFormat::f32) {
      values[i] = __uint_as_float(word_of(__ldg(vectors + i / 4), i % 4));
    } else {
      const uint32_t pair = word_of(__ldg(vectors), i / 2);
      if constexpr (Block::format == WeightFormat::f16) {
        values[i] = i % 2 == 0 ? __low2float(as_halves(pair)) : __high2float(as_halves(pair));
      } else {
        values[i] = __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
      }
    }
  }
}

}  // namespace kamerton::cuda
