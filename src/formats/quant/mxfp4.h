#pragma once

#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 2^(exponent - 128): half of an E8M0 number, since the levels are twice their E2M1 numbers.
struct PowerOfTwo {
  std::uint8_t exponent;

  [[nodiscard]] constexpr float to_float() const {
    return std::bit_cast<float>(exponent < 2 ? 0x00200000U << exponent : (exponent - 1U) << 23);
  }
};

/// 32 four-bit floats that share a power of two: the Open Compute Project's microscaling format.
struct MXFP4 : Coded<32, 32, 5, Range::centered, PowerOfTwo> {
  static constexpr WeightFormat format = WeightFormat::mxfp4;
  static constexpr std::string_view name = "MXFP4";
  static constexpr std::array<std::int8_t, 16> levels{0, 1,  2,  3,  4,  6,  8,  12,
                                                      0, -1, -2, -3, -4, -6, -8, -12};

  PowerOfTwo scale;
  std::array<std::uint8_t, 16> nibbles;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.codes = split_nibbles(nibbles);
    return fields;
  }
};
static_assert(sizeof(MXFP4) == 17);

}  // namespace kamerton::quant
