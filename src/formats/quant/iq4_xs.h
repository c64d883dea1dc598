#pragma once

#include "formats/quant/iq4_nl.h"

namespace kamerton::quant {

/// 256 four-bit weights on IQ4_NL's levels, in eight groups with signed 6-bit scales.
struct IQ4_XS : Coded<256, 32, 8> {
  static constexpr WeightFormat format = WeightFormat::iq4_xs;
  static constexpr std::string_view name = "IQ4_XS";
  static constexpr auto levels = IQ4_NL::levels;
  static constexpr GroupScales group_scale{.bits = 6, .first = -32};

  Half scale;
  std::array<std::uint8_t, 2> scale_high_bits;
  std::array<std::uint8_t, 4> scale_nibbles;
  std::array<std::uint8_t, 128> nibbles;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.codes = split_nibbles(nibbles);
    for (int group = 0; group < groups; ++group) {
      fields.group_scales[group] =
          packed_field<4>(scale_nibbles, group) | packed_field<2>(scale_high_bits, group) << 4;
    }
    return fields;
  }
};
static_assert(sizeof(IQ4_XS) == 136);

}  // namespace kamerton::quant
