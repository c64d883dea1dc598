#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace kamerton::conformance {

/// Rounding to 8 bits moves a value by up to half of 1/127 of its group's largest. This is the
/// standard deviation of that error, relative to the largest. It also bounds both 16-bit floats'.
inline constexpr float eight_bit_noise = 1 / (127 * 3.4641F);

/// The reference's rows, and for each value the standard deviation that rounding may add to it.
struct Expected {
  int width = 0;
  std::vector<float> values;
  std::vector<float> noise;
};

/// Throws Mismatch if one value is off by more than 6 times its noise, or if all of them together
/// are off by more than 1.25 times theirs.
void expect_close(std::string_view what, std::span<const float> actual, const Expected& expected);

/// Throws Mismatch unless the values are equal. Any NaN equals any other.
void expect_equal(std::string_view what, std::span<const float> actual,
                  std::span<const float> expected, int width);

/// Noise of `fraction` times the root mean square of each run of `length` values.
std::vector<float> relative_noise(std::span<const float> values, int length, float fraction);

float root_mean_square(std::span<const float> values);

}  // namespace kamerton::conformance
