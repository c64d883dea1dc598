#pragma once

#include "formats/quant/iq2_xxs.h"

namespace kamerton::quant {

/// 256 weights as 10-bit indices of eight magnitudes, with signs, and a 4-bit scale for each 16.
struct IQ2_S : Coded<256, 16, 7> {
  static constexpr WeightFormat format = WeightFormat::iq2_s;
  static constexpr std::string_view name = "IQ2_S";
  static constexpr auto levels = IQ2_XXS::levels;
  static constexpr const auto& codebook = codebooks::iq2_s;
  static constexpr int entry_weights = 8;
  static constexpr Signs signs = Signs::each_weight;
  static constexpr GroupScales group_scale = IQ2_XXS::group_scale;

  Half scale;
  std::array<std::uint8_t, 32> index_bytes;
  std::array<std::uint8_t, 32> sign_bits;
  std::array<std::uint8_t, 8> index_high_bits;
  std::array<std::uint8_t, 8> scale_nibbles;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.signs = sign_bits;
    for (int octet = 0; octet < 32; ++octet) {
      fields.indices[octet] = index_bytes[octet] | packed_field<2>(index_high_bits, octet) << 8;
    }
    for (int group = 0; group < groups; ++group) {
      fields.group_scales[group] = packed_field<4>(scale_nibbles, group);
    }
    return fields;
  }
};
static_assert(sizeof(IQ2_S) == 82);

}  // namespace kamerton::quant
