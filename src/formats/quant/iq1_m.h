#pragma once

#include "formats/quant/iq1_s.h"

namespace kamerton::quant {

/// As IQ1_S, with a sign for each 8 weights and a scale for each 16.
struct IQ1_M : Coded<256, 16, 5> {
  static constexpr WeightFormat format = WeightFormat::iq1_m;
  static constexpr std::string_view name = "IQ1_M";
  static constexpr auto levels = IQ1_S::levels;
  static constexpr const auto& codebook = codebooks::iq1_s;
  static constexpr int entry_weights = 8;
  static constexpr Signs signs = Signs::each_octet;
  static constexpr GroupScales group_scale = IQ1_S::group_scale;

  std::array<std::uint8_t, 32> index_bytes;
  /// For each octet, three bits of its index under its sign.
  std::array<std::uint8_t, 16> nibbles;
  /// Each has four groups' scales, under a nibble of the block's.
  std::array<std::uint16_t, 4> scales;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    for (int octet = 0; octet < 32; ++octet) {
      const int nibble = packed_field<4>(nibbles, octet);
      fields.indices[octet] = index_bytes[octet] | (nibble & 7) << 8;
      fields.signs[octet] = (nibble >> 3) * 255;
    }
    for (int group = 0; group < groups; ++group) {
      fields.group_scales[group] = (scales[group / 4] >> (group % 4 * 3)) & 7;
    }
    for (int word = 0; word < 4; ++word) {
      fields.scale.bits |= scales[word] >> 12 << (4 * word);
    }
    return fields;
  }
};
static_assert(sizeof(IQ1_M) == 56);

}  // namespace kamerton::quant
