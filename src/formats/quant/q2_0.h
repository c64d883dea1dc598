#pragma once

#include "formats/quant/coded.h"

namespace kamerton::quant {

/// Weights of -1, 0, 1 or 2 times one scale. Ternary models leave the last level unused.
template <int BlockWeights>
struct TwoBitLevels : Coded<BlockWeights, 32, 2> {
  static constexpr std::array<std::int8_t, 4> levels{-1, 0, 1, 2};
  static constexpr int zero = 1;
};

/// 64 two-bit weights with one scale.
struct Q2_0 : TwoBitLevels<64> {
  static constexpr WeightFormat format = WeightFormat::q2_0;
  static constexpr std::string_view name = "Q2_0";

  Half scale;
  std::array<std::uint8_t, 16> bit_pairs;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.codes = split_in_order<2>(bit_pairs);
    return fields;
  }
};
static_assert(sizeof(Q2_0) == 18);

}  // namespace kamerton::quant
