#pragma once

#include "formats/quant/block.h"

namespace kamerton::quant {

/// 256 six-bit weights around zero in sixteen groups, each with a signed 8-bit scale.
struct Q6_K : Quantized<256, 16, 6, Range::centered> {
  static constexpr WeightFormat format = WeightFormat::q6_k;
  static constexpr std::string_view name = "Q6_K";

  /// Each half of the block has 64 bytes here: its first 64 weights low, its last 64 high.
  std::array<std::uint8_t, 128> nibbles;
  /// Each half has 32 bytes here: two bits for each of its four runs of 32 weights.
  std::array<std::uint8_t, 64> high_bits;
  std::array<std::int8_t, 16> group_scales;
  Half scale;

  [[nodiscard]] constexpr Unpacked unpack() const {
    Unpacked block{{}, group_scales, {}, scale, {}};
    for (int half = 0; half < 2; ++half) {
      for (int run = 0; run < 4; ++run) {
        for (int i = 0; i < 32; ++i) {
          const int low = (nibbles[half * 64 + run % 2 * 32 + i] >> (run / 2 * 4)) & 15;
          const int high = (high_bits[half * 32 + i] >> (run * 2)) & 3;
          const int value = (low | high << 4) - zero;
          block.values[half * 128 + run * 32 + i] = static_cast<std::int8_t>(value);
        }
      }
    }
    return block;
  }

  static constexpr Q6_K pack(const Unpacked& block) {
    Q6_K packed{{}, {}, {}, block.group_scales, block.scale};
    for (int half = 0; half < 2; ++half) {
      for (int run = 0; run < 4; ++run) {
        for (int i = 0; i < 32; ++i) {
          const int value = block.values[half * 128 + run * 32 + i] + zero;
          packed.nibbles[half * 64 + run % 2 * 32 + i] |= (value & 15) << (run / 2 * 4);
          packed.high_bits[half * 32 + i] |= (value >> 4) << (run * 2);
        }
      }
    }
    return packed;
  }
};
static_assert(sizeof(Q6_K) == 210);

}  // namespace kamerton::quant
