#include "backends/xdna/encoding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <random>

#include "base/arithmetic.h"
#include "base/half.h"

namespace kamerton::xdna {
namespace {

constexpr int largest_block = 128;

/// Each `block` values, at least four, grow by the square root of that number.
void hadamard(std::span<float> values, std::size_t block) {
  // The first two rounds go together, since their pairs lie within one vector.
  for (std::size_t first = 0; first < values.size(); first += 4) {
    float* quad = &values[first];
    const float low_sum = quad[0] + quad[1];
    const float low_difference = quad[0] - quad[1];
    const float high_sum = quad[2] + quad[3];
    const float high_difference = quad[2] - quad[3];
    quad[0] = low_sum + high_sum;
    quad[1] = low_difference + high_difference;
    quad[2] = low_sum - high_sum;
    quad[3] = low_difference - high_difference;
  }
  for (std::size_t half = 4; half < block; half *= 2) {
    for (std::size_t first = 0; first < values.size(); first += 2 * half) {
      for (std::size_t index = first; index < first + half; ++index) {
        const float low = values[index];
        const float high = values[index + half];
        values[index] = low + high;
        values[index + half] = low - high;
      }
    }
  }
}

/// Not a number if any value is not. Comparing the bits lets it vectorise.
float largest_magnitude(std::span<const float> values) {
  std::int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<std::int32_t>(std::abs(value)));
  }
  return std::bit_cast<float>(largest);
}

template <typename Sum>
void add_scaled(const std::byte* bytes, float scale, const float* row_scales,
                std::span<float> totals) {
  const auto* sums = reinterpret_cast<const Sum*>(bytes);
  for (std::size_t row = 0; row < totals.size(); ++row) {
    totals[row] += static_cast<float>(sums[row]) * (scale * row_scales[row]);
  }
}

double element_at(Element element, const std::byte* line, int index) {
  if (element == Element::int8) {
    return reinterpret_cast<const std::int8_t*>(line)[index];
  }
  return reinterpret_cast<const BFloat16*>(line)[index].to_float();
}

}  // namespace

LineEncoder::LineEncoder(const Design& design)
    : design_(design),
      block_(std::gcd(design.columns, largest_block)),
      signs_(design.columns),
      rotated_(design.columns) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): all encoders must agree.
  const float magnitude = 1 / std::sqrt(static_cast<float>(block_));
  std::ranges::generate(signs_, [&] { return random() % 2 == 0 ? magnitude : -magnitude; });
}

float LineEncoder::encode(std::span<const float> values, std::byte* line) {
  std::fill_n(line, design_.line_bytes(), std::byte{0});
  if (design_.element == Element::bfloat16) {
    store_elements(design_.element, values, line);
    return 1;
  }
  const std::span<float> rotated = rotate(values);
  const float scale = largest_magnitude(rotated) / std::numeric_limits<std::int8_t>::max();
  if (std::isnormal(scale)) {
    for (float& value : rotated) {
      value *= 1 / scale;
    }
    store_elements(design_.element, rotated, line);
  }
  return scale;
}

std::span<float> LineEncoder::rotate(std::span<const float> values) {
  const std::span<float> rotated = std::span(rotated_).first(round_up(values.size(), block_));
  std::ranges::transform(values, signs_, rotated.begin(), std::multiplies());
  std::ranges::fill(rotated.subspan(values.size()), 0.0F);
  hadamard(rotated, block_);
  return rotated;
}

void store_elements(Element element, std::span<const float> values, std::byte* elements) {
  if (element == Element::bfloat16) {
    std::ranges::transform(values, reinterpret_cast<BFloat16*>(elements),
                           [](float value) { return BFloat16::from_float(value); });
  } else {
    std::ranges::transform(values, reinterpret_cast<std::int8_t*>(elements), [](float value) {
      return static_cast<std::int8_t>(value + std::copysign(0.5F, value));
    });
  }
}

double sum_at(Element element, const std::byte* sums, int index) {
  if (element == Element::int8) {
    return reinterpret_cast<const std::int32_t*>(sums)[index];
  }
  return reinterpret_cast<const float*>(sums)[index];
}

void add_sums(Element element, const std::byte* sums, float scale, const float* row_scales,
              std::span<float> totals) {
  if (element == Element::int8) {
    add_scaled<std::int32_t>(sums, scale, row_scales, totals);
  } else {
    add_scaled<float>(sums, scale, row_scales, totals);
  }
}

bool is_dot_product(const Design& design, const std::byte* inputs, const std::byte* weights,
                    double sum) {
  double expected = 0;
  double input_squares = 0;
  double weight_squares = 0;
  for (int column = 0; column < design.columns; ++column) {
    const double input = element_at(design.element, inputs, column);
    const double weight = element_at(design.element, weights, column);
    expected += input * weight;
    input_squares += input * input;
    weight_squares += weight * weight;
  }
  if (design.element == Element::int8) {
    return sum == expected;
  }
  // A design may keep only 8 bits of each value, under an exponent shared with its neighbours, and
  // flush the tiniest to zero.
  const double tolerance = std::sqrt(input_squares * weight_squares) / 32 + 1e-30;
  return !std::isfinite(tolerance) || std::abs(sum - expected) <= tolerance;
}

}  // namespace kamerton::xdna
