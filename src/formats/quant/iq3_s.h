#pragma once

#include "formats/quant/codebooks.h"
#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 256 weights as 9-bit indices of four magnitudes, with signs, and a 4-bit scale for each 32.
struct IQ3_S : Coded<256, 32, 5> {
  static constexpr WeightFormat format = WeightFormat::iq3_s;
  static constexpr std::string_view name = "IQ3_S";
  static constexpr std::array<std::int8_t, 16> levels{1,  3,  5,  7,  9,  11,  13,  15,
                                                      -1, -3, -5, -7, -9, -11, -13, -15};
  static constexpr const auto& codebook = codebooks::iq3_s;
  static constexpr int entry_weights = 4;
  static constexpr Signs signs = Signs::each_weight;
  static constexpr GroupScales group_scale{.bits = 4, .stride = 2};

  Half scale;
  std::array<std::uint8_t, 64> index_bytes;
  std::array<std::uint8_t, 8> index_high_bits;
  std::array<std::uint8_t, 32> sign_bits;
  std::array<std::uint8_t, 4> scale_nibbles;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    fields.signs = sign_bits;
    for (int entry = 0; entry < 64; ++entry) {
      fields.indices[entry] = index_bytes[entry] | packed_field<1>(index_high_bits, entry) << 8;
    }
    for (int group = 0; group < groups; ++group) {
      fields.group_scales[group] = packed_field<4>(scale_nibbles, group);
    }
    return fields;
  }
};
static_assert(sizeof(IQ3_S) == 110);

}  // namespace kamerton::quant
