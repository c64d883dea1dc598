#include "backends/conformance/compare.h"

#include <algorithm>
#include <cmath>

#include "backends/conformance/suite.h"

namespace kamerton::conformance {
namespace {

/// Throws Mismatch if `is_wrong(index)` holds anywhere. The rows and columns that the wrong values
/// span usually point at the fault.
template <typename Predicate>
void expect_none(std::string_view what, std::span<const float> actual,
                 std::span<const float> expected, std::size_t width, Predicate is_wrong) {
  if (actual.size() != expected.size()) {
    throw Mismatch("{}: {} values, want {}", what, actual.size(), expected.size());
  }
  std::size_t count = 0;
  std::size_t first = 0;
  std::size_t last = 0;
  std::size_t left = width;
  std::size_t right = 0;
  for (std::size_t index = 0; index < actual.size(); ++index) {
    if (is_wrong(index)) {
      first = count++ == 0 ? index : first;
      last = index;
      left = std::min(left, index % width);
      right = std::max(right, index % width);
    }
  }
  if (count > 0) {
    throw Mismatch("{}: {}/{} wrong in rows {}-{} cols {}-{}; [{},{}] is {:.5g}, want {:.5g}", what,
                   count, actual.size(), first / width, last / width, left, right, first / width,
                   first % width, actual[first], expected[first]);
  }
}

}  // namespace

void expect_close(std::string_view what, std::span<const float> actual, const Expected& expected) {
  constexpr float single_limit = 6;
  constexpr double joint_limit = 1.25;
  // Fewer values than this say too little about their spread.
  constexpr std::size_t joint_count = 128;
  double squares = 0;
  expect_none(what, actual, expected.values, expected.width, [&](std::size_t index) {
    const float error = std::abs(actual[index] - expected.values[index]);
    const float deviations = error == 0 ? 0 : error / expected.noise[index];
    squares += deviations * deviations;
    return std::isnan(deviations) || deviations > single_limit;
  });
  const double spread = std::sqrt(squares / static_cast<double>(actual.size()));
  if (actual.size() >= joint_count && spread > joint_limit) {
    throw Mismatch("{}: the rms error is {:.2f} times what rounding explains", what, spread);
  }
}

void expect_equal(std::string_view what, std::span<const float> actual,
                  std::span<const float> expected, int width) {
  expect_none(what, actual, expected, width, [&](std::size_t index) {
    return std::isnan(expected[index]) ? !std::isnan(actual[index])
                                       : actual[index] != expected[index];
  });
}

std::vector<float> relative_noise(std::span<const float> values, int length, float fraction) {
  std::vector<float> noise;
  for (std::size_t first = 0; first < values.size(); first += length) {
    noise.insert(noise.end(), length, fraction * root_mean_square(values.subspan(first, length)));
  }
  return noise;
}

float root_mean_square(std::span<const float> values) {
  double squares = 0;
  for (const double value : values) {
    squares += value * value;
  }
  return static_cast<float>(std::sqrt(squares / static_cast<double>(values.size())));
}

}  // namespace kamerton::conformance
