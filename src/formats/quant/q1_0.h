#pragma once

#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 128 weights that are one scale or its negative.
struct Q1_0 : Coded<128, 32, 2> {
  static constexpr WeightFormat format = WeightFormat::q1_0;
  static constexpr std::string_view name = "Q1_0";
  static constexpr std::array<std::int8_t, 2> levels{-1, 1};
  static constexpr int zero = 1;

  Half scale;
  std::array<std::uint8_t, 16> positive_bits;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.codes = split_in_order<1>(positive_bits);
    return fields;
  }
};
static_assert(sizeof(Q1_0) == 18);

}  // namespace kamerton::quant
