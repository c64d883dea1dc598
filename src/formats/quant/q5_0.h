#pragma once

#include "formats/quant/block.h"

namespace kamerton::quant {

/// 32 five-bit weights around zero, with one scale.
struct Q5_0 : Quantized<32, 32, 5, Range::centered> {
  static constexpr WeightFormat format = WeightFormat::q5_0;
  static constexpr std::string_view name = "Q5_0";

  Half scale;
  std::array<std::uint8_t, 4> fifth_bits;
  std::array<std::uint8_t, 16> nibbles;

  [[nodiscard]] constexpr Unpacked unpack() const {
    return {unpack_nibbles(nibbles, fifth_bits, zero), {1}, {0}, scale, {}};
  }

  static constexpr Q5_0 pack(const Unpacked& block) {
    return {{}, block.scale, pack_fifth_bits(block.values, zero), pack_nibbles(block.values, zero)};
  }
};
static_assert(sizeof(Q5_0) == 22);

}  // namespace kamerton::quant
