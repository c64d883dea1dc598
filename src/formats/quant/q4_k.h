#pragma once

#include "formats/quant/block.h"

namespace kamerton::quant {

/// 256 four-bit weights in eight groups, each with a 6-bit scale and a 6-bit minimum.
struct Q4_K : Quantized<256, 32, 4, Range::offset> {
  static constexpr WeightFormat format = WeightFormat::q4_k;
  static constexpr std::string_view name = "Q4_K";

  Half scale;
  Half minimum_scale;
  std::array<std::uint8_t, 12> packed_scales;
  /// Each run of 32 bytes holds an even group in its low nibbles and the next in its high ones.
  std::array<std::uint8_t, 128> nibbles;

  [[nodiscard]] constexpr Unpacked unpack() const {
    Unpacked block{{}, {}, {}, scale, minimum_scale};
    unpack_six_bit_scales(packed_scales, block);
    for (int group = 0; group < groups; ++group) {
      for (int i = 0; i < 32; ++i) {
        const int low = (nibbles[group / 2 * 32 + i] >> (group % 2 * 4)) & 15;
        block.values[group * 32 + i] = static_cast<std::int8_t>(low);
      }
    }
    return block;
  }

  static constexpr Q4_K pack(const Unpacked& block) {
    return {
        {}, block.scale, block.offset_scale, pack_six_bit_scales(block), pack_group_nibbles(block)};
  }
};
static_assert(sizeof(Q4_K) == 144);

}  // namespace kamerton::quant
