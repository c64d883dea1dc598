// A table is [row][position]. Every loop but the path's runs along the positions with no dependence
// between them, so it vectorises: even the median, which is a network of minima and maxima.

#include "speech/words/time_warping.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>

#include "base/parallel_for.h"

namespace kamerton::speech {
namespace {

/// The median is over a position and this many to either side.
constexpr std::size_t median_reach = 3;

float median_of_seven(const float* first) {
  std::array<float, 2 * median_reach + 1> values;
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = first[index];
  }
  const auto order = [&](std::size_t low, std::size_t high) {
    const float left = values[low];
    const float right = values[high];
    values[low] = std::min(left, right);
    values[high] = std::max(left, right);
  };
  // clang-format off
  order(0, 5); order(0, 3); order(1, 6); order(2, 4); order(0, 1); order(3, 5); order(2, 6);
  order(2, 3); order(3, 6); order(4, 5); order(1, 4); order(1, 3); order(3, 4);
  // clang-format on
  return values[median_reach];
}

/// How much more each row attends to a position than the other rows do, in standard deviations, and
/// smoothed over time.
std::vector<float> affinities(std::span<const float> weights, std::size_t positions) {
  constexpr std::size_t stride = WhisperModel::audio_context;
  const std::size_t rows = weights.size() / stride;
  const float share = 1 / static_cast<float>(rows);
  std::vector<float> means(positions);
  std::vector<float> scales(positions, std::numeric_limits<float>::min());
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t at = 0; at < positions; ++at) {
      means[at] += weights[row * stride + at] * share;
    }
  }
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t at = 0; at < positions; ++at) {
      const float deviation = weights[row * stride + at] - means[at];
      scales[at] += deviation * deviation * share;
    }
  }
  for (float& scale : scales) {
    scale = 1 / std::sqrt(scale);
  }

  std::vector<float> table(rows * positions);
  std::vector<float> padded(positions + 2 * median_reach);
  float* const line = &padded[median_reach];
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t at = 0; at < positions; ++at) {
      line[at] = (weights[row * stride + at] - means[at]) * scales[at];
    }
    for (std::size_t step = 1; step <= median_reach; ++step) {
      const std::size_t mirrored = std::min(step, positions - 1);
      padded[median_reach - step] = line[mirrored];
      line[positions - 1 + step] = line[positions - 1 - mirrored];
    }
    for (std::size_t at = 0; at < positions; ++at) {
      table[row * positions + at] = median_of_seven(&padded[at]);
    }
  }
  return table;
}

/// Where each row starts on the path of the highest sum, from the table's first cell to its last.
std::vector<int> follow_best_path(std::span<const float> table, int rows, int positions) {
  enum class Step : std::uint8_t { both, row, position };
  constexpr float unreachable = -std::numeric_limits<float>::infinity();
  std::vector<Step> steps(table.size());
  // The best sums in the row above and in this one, each after a cell that lies outside the table.
  std::vector<float> above(positions + 1, unreachable);
  std::vector<float> sums(positions + 1, unreachable);
  above.front() = 0;
  for (std::size_t cell = 0; cell < table.size(); above.swap(sums)) {
    sums.front() = unreachable;
    for (int at = 0; at < positions; ++at, ++cell) {
      const float both = above[at];
      const float row = above[at + 1];
      const float position = sums[at];
      sums[at + 1] = table[cell] + std::max({both, row, position});
      steps[cell] = position >= std::max(both, row) ? Step::position
                    : both > row                    ? Step::both
                                                    : Step::row;
    }
  }
  std::vector<int> starts(rows);
  for (int row = rows - 1, at = positions - 1; row > 0 && at > 0;) {
    const Step step = steps[static_cast<std::size_t>(row) * positions + at];
    if (step != Step::position) {
      starts[row--] = at;
    }
    at -= step != Step::row ? 1 : 0;
  }
  return starts;
}

}  // namespace

std::vector<int> warp_time(const CrossAttention& attention, int rows, int positions, int threads) {
  std::vector<float> total(static_cast<std::size_t>(rows) * positions);
  std::vector<std::vector<float>> tables;
  for (int first = 0; first < attention.heads(); first += threads) {
    tables.resize(std::min(threads, attention.heads() - first));
    parallel_for(static_cast<int>(tables.size()), threads, [&](int index) {
      tables[index] = affinities(attention.weights(first + index, rows), positions);
    });
    for (const std::vector<float>& table : tables) {
      std::ranges::transform(total, table, total.begin(), std::plus());
    }
  }
  return follow_best_path(total, rows, positions);
}

}  // namespace kamerton::speech
