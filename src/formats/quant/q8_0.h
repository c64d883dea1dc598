#pragma once

#include "formats/quant/block.h"

namespace kamerton::quant {

/// 32 signed bytes with one scale.
struct Q8_0 : Quantized<32, 32, 8, Range::centered> {
  static constexpr WeightFormat format = WeightFormat::q8_0;
  static constexpr std::string_view name = "Q8_0";

  Half scale;
  std::array<std::int8_t, 32> values;

  [[nodiscard]] constexpr Unpacked unpack() const { return {values, {1}, {0}, scale, {}}; }

  static constexpr Q8_0 pack(const Unpacked& block) { return {{}, block.scale, block.values}; }
};
static_assert(sizeof(Q8_0) == 34);

}  // namespace kamerton::quant
