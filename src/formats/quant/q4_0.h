#pragma once

#include "formats/quant/block.h"

namespace kamerton::quant {

/// 32 four-bit weights around zero, with one scale.
struct Q4_0 : Quantized<32, 32, 4, Range::centered> {
  static constexpr WeightFormat format = WeightFormat::q4_0;
  static constexpr std::string_view name = "Q4_0";

  Half scale;
  std::array<std::uint8_t, 16> nibbles;

  [[nodiscard]] constexpr Unpacked unpack() const {
    return {unpack_nibbles(nibbles, {}, zero), {1}, {0}, scale, {}};
  }

  static constexpr Q4_0 pack(const Unpacked& block) {
    return {{}, block.scale, pack_nibbles(block.values, zero)};
  }
};
static_assert(sizeof(Q4_0) == 18);

}  // namespace kamerton::quant
