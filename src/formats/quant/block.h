#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/half.h"
#include "formats/quant/weight_format.h"

/// A format is a struct with the layout of one block in the file. A quantised one derives from
/// `Quantized` and says how its block unpacks and packs; every generic kernel, repacker and encoder
/// is built on that. All of it is constexpr, so that device code can call it.
namespace kamerton::quant {

/// What a quantised block holds, as small integers with scales.
template <int BlockWeights, int GroupWeights>
struct UnpackedBlock {
  std::array<std::int8_t, BlockWeights> values;
  std::array<std::int8_t, BlockWeights / GroupWeights> group_scales;
  std::array<std::int8_t, BlockWeights / GroupWeights> group_offsets;
  Half scale;
  Half offset_scale;

  /// Weight `i` is `step(g) * values[i] + offset(g)`, where `g` is `i / GroupWeights`.
  [[nodiscard]] constexpr float step(int group) const {
    return scale.to_float() * static_cast<float>(group_scales[group]);
  }
  [[nodiscard]] constexpr float offset(int group) const {
    return offset_scale.to_float() * static_cast<float>(group_offsets[group]);
  }
};

enum class Range {
  centered,  ///< Values lie either side of zero, and offsets are zero.
  offset,    ///< Values start at zero, and each group has an offset.
};

template <int BlockWeights, int GroupWeights, int Bits, Range ValueRange>
struct Quantized {
  static constexpr bool quantized = true;
  static constexpr int block_weights = BlockWeights;
  static constexpr int group_weights = GroupWeights;
  static constexpr int groups = BlockWeights / GroupWeights;
  static constexpr int bits = Bits;
  static constexpr bool has_offset = ValueRange == Range::offset;
  /// `value + zero` lies in [0, 2^bits).
  static constexpr int zero = has_offset ? 0 : 1 << (Bits - 1);

  using Unpacked = UnpackedBlock<BlockWeights, GroupWeights>;
};

/// The 32-weight formats keep the low four bits of weights `i` and `i + 16` in byte `i`, and any
/// fifth bit of weight `i` in bit `i` of a word.
constexpr std::array<std::int8_t, 32> unpack_nibbles(const std::array<std::uint8_t, 16>& nibbles,
                                                     const std::array<std::uint8_t, 4>& fifth_bits,
                                                     int zero) {
  std::array<std::int8_t, 32> values{};
  for (int i = 0; i < 16; ++i) {
    const int first_high = (fifth_bits[i / 8] >> (i % 8)) & 1;
    const int second_high = (fifth_bits[2 + i / 8] >> (i % 8)) & 1;
    values[i] = static_cast<std::int8_t>(((nibbles[i] & 15) | first_high << 4) - zero);
    values[i + 16] = static_cast<std::int8_t>(((nibbles[i] >> 4) | second_high << 4) - zero);
  }
  return values;
}

constexpr std::array<std::uint8_t, 16> pack_nibbles(const std::array<std::int8_t, 32>& values,
                                                    int zero) {
  std::array<std::uint8_t, 16> nibbles{};
  for (int i = 0; i < 16; ++i) {
    nibbles[i] =
        static_cast<std::uint8_t>(((values[i] + zero) & 15) | (values[i + 16] + zero) << 4);
  }
  return nibbles;
}

constexpr std::array<std::uint8_t, 4> pack_fifth_bits(const std::array<std::int8_t, 32>& values,
                                                      int zero) {
  std::array<std::uint8_t, 4> fifth_bits{};
  for (int i = 0; i < 32; ++i) {
    fifth_bits[i / 8] |= ((values[i] + zero) >> 4) << (i % 8);
  }
  return fifth_bits;
}

/// Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit minima in twelve bytes: the first four of
/// each whole, the last four as a nibble with two more bits on top of the first four.
constexpr void unpack_six_bit_scales(const std::array<std::uint8_t, 12>& packed,
                                     UnpackedBlock<256, 32>& block) {
  for (int i = 0; i < 4; ++i) {
    const int late_scale = (packed[i + 8] & 15) | (packed[i] >> 6) << 4;
    const int late_minimum = (packed[i + 8] >> 4) | (packed[i + 4] >> 6) << 4;
    block.group_scales[i] = static_cast<std::int8_t>(packed[i] & 63);
    block.group_scales[i + 4] = static_cast<std::int8_t>(late_scale);
    block.group_offsets[i] = static_cast<std::int8_t>(-(packed[i + 4] & 63));
    block.group_offsets[i + 4] = static_cast<std::int8_t>(-late_minimum);
  }
}

constexpr std::array<std::uint8_t, 12> pack_six_bit_scales(const UnpackedBlock<256, 32>& block) {
  std::array<std::uint8_t, 12> packed{};
  for (int i = 0; i < 4; ++i) {
    const int late_scale = +block.group_scales[i + 4];
    const int late_minimum = -block.group_offsets[i + 4];
    packed[i] = static_cast<std::uint8_t>(block.group_scales[i] | (late_scale >> 4) << 6);
    packed[i + 4] = static_cast<std::uint8_t>(-block.group_offsets[i] | (late_minimum >> 4) << 6);
    packed[i + 8] = static_cast<std::uint8_t>((late_scale & 15) | late_minimum << 4);
  }
  return packed;
}

/// The low four bits of a Q4_K or Q5_K block's values, two groups to a run of 32 bytes.
constexpr std::array<std::uint8_t, 128> pack_group_nibbles(const UnpackedBlock<256, 32>& block) {
  std::array<std::uint8_t, 128> nibbles{};
  for (int group = 0; group < 8; ++group) {
    for (int i = 0; i < 32; ++i) {
      nibbles[group / 2 * 32 + i] |= (block.values[group * 32 + i] & 15) << (group % 2 * 4);
    }
  }
  return nibbles;
}

}  // namespace kamerton::quant
