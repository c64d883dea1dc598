#pragma once

#include "formats/quant/codebooks.h"
#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 256 weights as 8-bit indices of eight magnitudes, with even signs, and a 4-bit scale for
/// each 32.
struct IQ2_XXS : Coded<256, 32, 7> {
  static constexpr WeightFormat format = WeightFormat::iq2_xxs;
  static constexpr std::string_view name = "IQ2_XXS";
  static constexpr std::array<std::int8_t, 8> levels{8, 25, 43, 0, -8, -25, -43, 0};
  static constexpr const auto& codebook = codebooks::iq2_xxs;
  static constexpr int entry_weights = 8;
  static constexpr Signs signs = Signs::even;
  static constexpr GroupScales group_scale{.bits = 4, .stride = 2, .unit = 0.125F};

  struct Group {
    std::array<std::uint8_t, 4> indices;
    SignsAndScale signs_and_scale;
  };

  Half scale;
  std::array<Group, 8> parts;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    for (int group = 0; group < groups; ++group) {
      for (int octet = 0; octet < 4; ++octet) {
        fields.indices[group * 4 + octet] = parts[group].indices[octet];
      }
      parts[group].signs_and_scale.split_into(fields, group);
    }
    return fields;
  }
};
static_assert(sizeof(IQ2_XXS) == 66);

}  // namespace kamerton::quant
