#include "base/half.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace kamerton {
namespace {

constexpr std::uint16_t half_infinity = 0x7C00;

/// The value that IEEE 754 assigns to a finite, positive binary16 pattern.
float defined_value(int bits) {
  const int exponent = bits >> 10;
  const auto fraction = static_cast<float>(bits & 1023);
  return exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
}

TEST(Half, EveryFiniteValueConvertsBothWays) {
  for (int value = 0; value < int{half_infinity}; ++value) {
    const auto bits = static_cast<std::uint16_t>(value);
    ASSERT_EQ(Half{bits}.to_float(), defined_value(bits));
    ASSERT_EQ(Half::from_float(defined_value(bits)).bits, bits);
    ASSERT_EQ(Half::from_float(-defined_value(bits)).bits, bits | 0x8000);
  }
}

TEST(Half, RoundsToNearestAndTiesToEven) {
  for (int bits = 0; bits < int{half_infinity}; ++bits) {
    const float tie = (defined_value(bits) + defined_value(bits + 1)) / 2;
    ASSERT_EQ(Half::from_float(tie).bits, bits + bits % 2);
    ASSERT_EQ(Half::from_float(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(Half::from_float(std::nextafter(tie, 1e9F)).bits, bits + 1);
  }
}

TEST(Half, KeepsInfinityAndNaN) {
  EXPECT_EQ(Half::from_float(1e9F).to_float(), std::numeric_limits<float>::infinity());
  EXPECT_TRUE(std::isnan(Half::from_float(std::nanf("")).to_float()));
}

TEST(BFloat16, RoundsTiesToEvenAndKeepsNaN) {
  EXPECT_EQ(BFloat16::from_float(257).to_float(), 256);
  EXPECT_EQ(BFloat16::from_float(259).to_float(), 260);
  EXPECT_TRUE(std::isnan(BFloat16::from_float(std::bit_cast<float>(0x7F800001U)).to_float()));
}

}  // namespace
}  // namespace kamerton
