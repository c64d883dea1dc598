#pragma once

#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 256 two-bit weights in sixteen groups, each with a 4-bit scale and a 4-bit minimum.
struct Q2_K : Coded<256, 16, 2, Range::offset> {
  static constexpr WeightFormat format = WeightFormat::q2_k;
  static constexpr std::string_view name = "Q2_K";
  static constexpr std::array<std::int8_t, 4> levels{0, 1, 2, 3};
  static constexpr GroupScales group_scale{.bits = 4, .first = 0};

  std::array<std::uint8_t, 16> scales_and_minima;
  std::array<std::uint8_t, 64> bit_pairs;
  Half scale;
  Half minimum_scale;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.codes = split_bit_pairs(bit_pairs);
    fields.minimum_scale = minimum_scale;
    for (int group = 0; group < groups; ++group) {
      fields.group_scales[group] = scales_and_minima[group] & 15;
      fields.group_minima[group] = scales_and_minima[group] >> 4;
    }
    return fields;
  }
};
static_assert(sizeof(Q2_K) == 84);

}  // namespace kamerton::quant
