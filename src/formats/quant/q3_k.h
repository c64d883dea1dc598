#pragma once

#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 256 three-bit weights around zero in sixteen groups, each with a signed 6-bit scale.
struct Q3_K : Coded<256, 16, 3> {
  static constexpr WeightFormat format = WeightFormat::q3_k;
  static constexpr std::string_view name = "Q3_K";
  static constexpr std::array<std::int8_t, 8> levels{-4, -3, -2, -1, 0, 1, 2, 3};
  static constexpr GroupScales group_scale{.bits = 6, .first = -32};

  /// Bit `r` of byte `i` belongs to weight `32 * r + i`.
  std::array<std::uint8_t, 32> third_bits;
  std::array<std::uint8_t, 64> bit_pairs;
  std::array<std::uint8_t, 8> scale_nibbles;
  std::array<std::uint8_t, 4> scale_high_bits;
  Half scale;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.codes = split_bit_pairs(bit_pairs);
    for (int run = 0; run < 8; ++run) {
      for (int i = 0; i < 32; ++i) {
        fields.codes[run * 32 + i] |= ((third_bits[i] >> run) & 1) << 2;
      }
    }
    for (int group = 0; group < groups; ++group) {
      fields.group_scales[group] = packed_field<4>(scale_nibbles, group % 8 * 2 + group / 8) |
                                   packed_field<2>(scale_high_bits, group % 4 * 4 + group / 4) << 4;
    }
    return fields;
  }
};
static_assert(sizeof(Q3_K) == 110);

}  // namespace kamerton::quant
