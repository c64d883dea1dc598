#pragma once

#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 32 four-bit weights on levels that are closer near zero, with one scale.
struct IQ4_NL : Coded<32, 32, 8> {
  static constexpr WeightFormat format = WeightFormat::iq4_nl;
  static constexpr std::string_view name = "IQ4_NL";
  static constexpr std::array<std::int8_t, 16> levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                      1,    13,   25,  38,  53,  69,  89,  113};

  Half scale;
  std::array<std::uint8_t, 16> nibbles;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.codes = split_nibbles(nibbles);
    return fields;
  }
};
static_assert(sizeof(IQ4_NL) == 18);

}  // namespace kamerton::quant
