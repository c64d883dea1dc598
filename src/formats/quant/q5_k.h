#pragma once

#include "formats/quant/block.h"

namespace kamerton::quant {

/// Q4_K with a fifth bit for every weight.
struct Q5_K : Quantized<256, 32, 5, Range::offset> {
  static constexpr WeightFormat format = WeightFormat::q5_k;
  static constexpr std::string_view name = "Q5_K";

  Half scale;
  Half minimum_scale;
  std::array<std::uint8_t, 12> packed_scales;
  /// Bit `g` of byte `i` belongs to weight `i` of group `g`.
  std::array<std::uint8_t, 32> fifth_bits;
  std::array<std::uint8_t, 128> nibbles;

  [[nodiscard]] constexpr Unpacked unpack() const {
    Unpacked block{{}, {}, {}, scale, minimum_scale};
    unpack_six_bit_scales(packed_scales, block);
    for (int group = 0; group < groups; ++group) {
      for (int i = 0; i < 32; ++i) {
        const int low = (nibbles[group / 2 * 32 + i] >> (group % 2 * 4)) & 15;
        const int high = (fifth_bits[i] >> group) & 1;
        block.values[group * 32 + i] = static_cast<std::int8_t>(low | high << 4);
      }
    }
    return block;
  }

  static constexpr Q5_K pack(const Unpacked& block) {
    Q5_K packed{{},
                block.scale,
                block.offset_scale,
                pack_six_bit_scales(block),
                {},
                pack_group_nibbles(block)};
    for (int group = 0; group < groups; ++group) {
      for (int i = 0; i < 32; ++i) {
        packed.fifth_bits[i] |= (block.values[group * 32 + i] >> 4) << group;
      }
    }
    return packed;
  }
};
static_assert(sizeof(Q5_K) == 176);

}  // namespace kamerton::quant
