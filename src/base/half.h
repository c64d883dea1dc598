#pragma once

#include <bit>
#include <cstdint>

namespace kamerton {

/// An IEEE 754 binary16 value. The conversions are portable and constexpr, so device code can call
/// them; kernels use the hardware's own.
struct Half {
  std::uint16_t bits;

  /// Rounds to nearest, ties to even. Values beyond the range become infinite.
  static constexpr Half from_float(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t sign = (word >> 16) & 0x8000U;
    const std::uint32_t magnitude = word & 0x7FFFFFFFU;
    std::uint32_t rest = 0;
    if (magnitude >= 0x47800000U) {
      rest = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    } else if (magnitude < 0x38800000U) {
      // Adding one half leaves the subnormal, correctly rounded, in the low bits.
      rest = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    } else {
      const std::uint32_t odd = (magnitude >> 13) & 1U;
      rest = (magnitude - 0x38000000U + 0xFFFU + odd) >> 13;
    }
    return {static_cast<std::uint16_t>(sign | rest)};
  }

  [[nodiscard]] constexpr float to_float() const {
    const std::uint32_t sign = (bits & 0x8000U) << 16;
    const std::uint32_t rest = bits & 0x7FFFU;
    std::uint32_t magnitude = (rest << 13) + 0x38000000U;
    if (rest >= 0x7C00U) {
      magnitude += 0x38000000U;
    } else if (rest < 0x0400U) {
      magnitude = std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F);
    }
    return std::bit_cast<float>(sign | magnitude);
  }
};

/// The upper half of a float.
struct BFloat16 {
  std::uint16_t bits;

  /// Rounds to nearest, ties to even.
  static constexpr BFloat16 from_float(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    if ((word & 0x7FFFFFFFU) > 0x7F800000U) {
      return {static_cast<std::uint16_t>((word >> 16) | 0x40U)};
    }
    return {static_cast<std::uint16_t>((word + 0x7FFFU + ((word >> 16) & 1U)) >> 16)};
  }

  [[nodiscard]] constexpr float to_float() const {
    return std::bit_cast<float>(std::uint32_t{bits} << 16);
  }
};

}  // namespace kamerton
