#pragma once

#include "formats/quant/pq2_0.h"

namespace kamerton::quant {

/// 128 weights of -1, 0 or 1 with one scale. A byte is a fraction of 256, whose first digits in
/// base three are codes. Kernels would spend longer on those digits than on the product, so back
/// ends hold two bits for each.
struct PTQ1_0 : TwoBitLevels<128> {
  static constexpr WeightFormat format = WeightFormat::ptq1_0;
  static constexpr std::string_view name = "PTQ1_0";
  using Held = PQ2_0;

  // In each of these, the bytes' first digits are consecutive codes, and their second ones follow.
  std::array<std::uint8_t, 16> first_80;
  std::array<std::uint8_t, 8> next_40;
  std::array<std::uint8_t, 2> last_8;
  Half scale;

  [[nodiscard]] constexpr Fields split() const {
    Fields fields{};
    fields.scale = scale;
    split_digits<5>(first_80, fields.codes.data());
    split_digits<5>(next_40, &fields.codes[80]);
    split_digits<4>(last_8, &fields.codes[120]);
    return fields;
  }

 private:
  template <int Digits, std::size_t Size>
  static constexpr void split_digits(std::array<std::uint8_t, Size> fractions,
                                     std::uint8_t* codes) {
    for (int digit = 0; digit < Digits; ++digit) {
      for (std::size_t i = 0; i < Size; ++i) {
        const unsigned tripled = fractions[i] * 3U;
        codes[digit * Size + i] = static_cast<std::uint8_t>(tripled >> 8);
        fractions[i] = static_cast<std::uint8_t>(tripled);
      }
    }
  }
};
static_assert(sizeof(PTQ1_0) == 28);

}  // namespace kamerton::quant
