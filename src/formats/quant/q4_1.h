#pragma once

#include "formats/quant/block.h"

namespace kamerton::quant {

/// 32 four-bit weights above a minimum, with one scale.
struct Q4_1 : Quantized<32, 32, 4, Range::offset> {
  static constexpr WeightFormat format = WeightFormat::q4_1;
  static constexpr std::string_view name = "Q4_1";

  Half scale;
  Half minimum;
  std::array<std::uint8_t, 16> nibbles;

  [[nodiscard]] constexpr Unpacked unpack() const {
    return {unpack_nibbles(nibbles, {}, zero), {1}, {1}, scale, minimum};
  }

  static constexpr Q4_1 pack(const Unpacked& block) {
    return {{}, block.scale, block.offset_scale, pack_nibbles(block.values, zero)};
  }
};
static_assert(sizeof(Q4_1) == 20);

}  // namespace kamerton::quant
