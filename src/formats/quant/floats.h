#pragma once

#include "formats/quant/block.h"

/// The unquantised formats: a block is one weight.
namespace kamerton::quant {

struct Unquantized {
  static constexpr bool quantized = false;
  static constexpr int block_weights = 1;
};

struct F32 : Unquantized {
  static constexpr WeightFormat format = WeightFormat::f32;
  static constexpr std::string_view name = "F32";

  float value;

  [[nodiscard]] constexpr float to_float() const { return value; }
};

struct F16 : Unquantized {
  static constexpr WeightFormat format = WeightFormat::f16;
  static constexpr std::string_view name = "F16";

  Half value;

  [[nodiscard]] constexpr float to_float() const { return value.to_float(); }
};

struct BF16 : Unquantized {
  static constexpr WeightFormat format = WeightFormat::bf16;
  static constexpr std::string_view name = "BF16";

  BFloat16 value;

  [[nodiscard]] constexpr float to_float() const { return value.to_float(); }
};

}  // namespace kamerton::quant
