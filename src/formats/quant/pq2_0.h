#pragma once

#include "formats/quant/q2_0.h"

namespace kamerton::quant {

/// As Q2_0, with a scale for each 128 weights.
struct PQ2_0 : TwoBitLevels<128> {
  static constexpr WeightFormat format = WeightFormat::pq2_0;
  static constexpr std::string_view name = "PQ2_0";

  Half scale;
  std::array<std::uint8_t, 32> bit_pairs;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.codes = split_in_order<2>(bit_pairs);
    return fields;
  }
};
static_assert(sizeof(PQ2_0) == 34);

}  // namespace kamerton::quant
