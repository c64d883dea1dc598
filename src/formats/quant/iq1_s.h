#pragma once

#include "formats/quant/codebooks.h"
#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 256 weights as 11-bit indices of eight values of -1, 0 or 1. Each 32 have a 3-bit scale, and the
/// sign of an eighth that is added to them all.
struct IQ1_S : Coded<256, 32, 5> {
  static constexpr WeightFormat format = WeightFormat::iq1_s;
  static constexpr std::string_view name = "IQ1_S";
  static constexpr std::array<std::int8_t, 8> levels{-7, 1, 9, 0, -9, -1, 7, 0};
  static constexpr const auto& codebook = codebooks::iq1_s;
  static constexpr int entry_weights = 8;
  static constexpr Signs signs = Signs::each_group;
  static constexpr GroupScales group_scale{.bits = 3, .stride = 2, .unit = 0.125F};

  Half scale;
  std::array<std::uint8_t, 32> index_bytes;
  /// For each group, three bits of each of its four indices, then its scale, then its sign.
  std::array<std::uint16_t, 8> group_bits;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    for (int octet = 0; octet < 32; ++octet) {
      const int rest = group_bits[octet / 4];
      fields.indices[octet] = index_bytes[octet] | ((rest >> (octet % 4 * 3)) & 7) << 8;
      fields.signs[octet] = (rest >> 15) * 255;
      fields.group_scales[octet / 4] = (rest >> 12) & 7;
    }
    return fields;
  }
};
static_assert(sizeof(IQ1_S) == 50);

}  // namespace kamerton::quant
