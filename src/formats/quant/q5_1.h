#pragma once

#include "formats/quant/block.h"

namespace kamerton::quant {

/// 32 five-bit weights above a minimum, with one scale.
struct Q5_1 : Quantized<32, 32, 5, Range::offset> {
  static constexpr WeightFormat format = WeightFormat::q5_1;
  static constexpr std::string_view name = "Q5_1";

  Half scale;
  Half minimum;
  std::array<std::uint8_t, 4> fifth_bits;
  std::array<std::uint8_t, 16> nibbles;

  [[nodiscard]] constexpr Unpacked unpack() const {
    return {unpack_nibbles(nibbles, fifth_bits, zero), {1}, {1}, scale, minimum};
  }

  static constexpr Q5_1 pack(const Unpacked& block) {
    return {{},
            block.scale,
            block.offset_scale,
            pack_fifth_bits(block.values, zero),
            pack_nibbles(block.values, zero)};
  }
};
static_assert(sizeof(Q5_1) == 24);

}  // namespace kamerton::quant
