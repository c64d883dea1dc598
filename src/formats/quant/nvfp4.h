#pragma once

#include "formats/quant/mxfp4.h"

namespace kamerton::quant {

/// 64 four-bit floats, with an 8-bit float for each 16: NVIDIA's format. Those have too little
/// range for a model's weights, so the whole matrix has a scale too.
struct NVFP4 : Coded<64, 16, 5, Range::centered, MatrixScale> {
  static constexpr WeightFormat format = WeightFormat::nvfp4;
  static constexpr std::string_view name = "NVFP4";
  static constexpr auto levels = MXFP4::levels;
  /// The levels are twice their E2M1 numbers.
  static constexpr GroupScales group_scale{.bits = 8, .unit = 0.5F, .floating = true};

  /// Their signs are ignored, and a positive NaN is zero.
  std::array<std::uint8_t, 4> scales;
  std::array<std::uint8_t, 32> nibbles;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.codes = split_nibbles<16>(nibbles);
    for (int group = 0; group < groups; ++group) {
      fields.group_scales[group] = scales[group] == 0x7F ? 0 : scales[group] & 0x7F;
    }
    return fields;
  }
};
static_assert(sizeof(NVFP4) == 36);

}  // namespace kamerton::quant
