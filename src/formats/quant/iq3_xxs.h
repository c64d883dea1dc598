#pragma once

#include "formats/quant/codebooks.h"
#include "formats/quant/coded.h"

namespace kamerton::quant {

/// 256 weights as 8-bit indices of four magnitudes, with even signs, and a 4-bit scale for each 32.
struct IQ3_XXS : Coded<256, 32, 7> {
  static constexpr WeightFormat format = WeightFormat::iq3_xxs;
  static constexpr std::string_view name = "IQ3_XXS";
  static constexpr std::array<std::int8_t, 16> levels{4,  12,  20,  28,  36,  44,  52,  62,
                                                      -4, -12, -20, -28, -36, -44, -52, -62};
  static constexpr const auto& codebook = codebooks::iq3_xxs;
  static constexpr int entry_weights = 4;
  static constexpr Signs signs = Signs::even;
  static constexpr GroupScales group_scale{.bits = 4, .stride = 2, .unit = 0.25F};

  Half scale;
  std::array<std::uint8_t, 64> indices;
  std::array<SignsAndScale, 8> signs_and_scales;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    for (int entry = 0; entry < 64; ++entry) {
      fields.indices[entry] = indices[entry];
    }
    for (int group = 0; group < groups; ++group) {
      signs_and_scales[group].split_into(fields, group);
    }
    return fields;
  }
};
static_assert(sizeof(IQ3_XXS) == 98);

}  // namespace kamerton::quant
