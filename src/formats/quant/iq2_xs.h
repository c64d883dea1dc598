#pragma once

#include "formats/quant/iq2_xxs.h"

namespace kamerton::quant {

/// 256 weights as 9-bit indices of eight magnitudes, with even signs, and a 4-bit scale for
/// each 16.
struct IQ2_XS : Coded<256, 16, 7> {
  static constexpr WeightFormat format = WeightFormat::iq2_xs;
  static constexpr std::string_view name = "IQ2_XS";
  static constexpr auto levels = IQ2_XXS::levels;
  static constexpr const auto& codebook = codebooks::iq2_xs;
  static constexpr int entry_weights = 8;
  static constexpr Signs signs = Signs::even;
  static constexpr GroupScales group_scale = IQ2_XXS::group_scale;

  Half scale;
  /// An index, under seven signs.
  std::array<std::uint16_t, 32> octets;
  std::array<std::uint8_t, 8> scale_nibbles;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    for (int octet = 0; octet < 32; ++octet) {
      fields.indices[octet] = octets[octet] & 511;
      fields.signs[octet] = with_even_parity(octets[octet] >> 9);
    }
    for (int group = 0; group < groups; ++group) {
      fields.group_scales[group] = packed_field<4>(scale_nibbles, group);
    }
    return fields;
  }
};
static_assert(sizeof(IQ2_XS) == 74);

}  // namespace kamerton::quant
