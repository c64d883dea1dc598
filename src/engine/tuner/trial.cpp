#include "engine/tuner/trial.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/arithmetic.h"

namespace kamerton::tuner {

LoneBatch::LoneBatch(int position, int rows, std::span<const Token> tokens, int memory, Phase phase)
    : pages_(divide_up(std::max(position + rows, memory), page_tokens)),
      segment_{.rows = rows, .position = position, .pages = pages_, .window_pages = pages_},
      memory_{.rows = rows, .position = memory, .pages = pages_},
      output_{.row = rows - 1},
      batch_{tokens,
             {&segment_, 1},
             {&output_, tokens.empty() ? 0U : 1U},
             {&memory_, memory == 0 ? 0U : 1U},
             {},
             phase} {
  std::iota(pages_.begin(), pages_.end(), 0);
}

void LoneBatch::add_image() {
  constexpr int columns = 7;
  const int rows = segment_.rows;
  image_ = {rows / 8, batch_.phase == Phase::decode ? 1 : rows - rows / 4};
  for (int row = 0; row < rows; ++row) {
    places_.push_back({segment_.position / 2, row / columns, row % columns});
  }
  batch_.media = {&image_, 1};
  batch_.places = places_;
}

StageLimits LoneBatch::limits(int rows, int context) {
  return {.rows = rows,
          .segments = 1,
          .outputs = 1,
          .context = context,
          .pages = divide_up(context, page_tokens),
          .states = 1,
          .window_pages = divide_up(context, page_tokens)};
}

std::vector<float> random_values(std::size_t count, std::minstd_rand& random) {
  constexpr float unit = 2.0F / static_cast<float>(std::minstd_rand::max());
  std::vector<float> values(count);
  std::ranges::generate(values, [&] {
    return (static_cast<float>(random()) * unit - 1) * std::numbers::sqrt3_v<float>;
  });
  return values;
}

double worst_row_error(std::span<const float> values, std::span<const float> expected,
                       std::size_t width) {
  double worst = 0;
  for (std::size_t first = 0; first < expected.size(); first += width) {
    double distance = 0;
    double length = 1e-30;
    for (std::size_t index = first; index < first + width; ++index) {
      const double wanted = expected[index];
      distance += (values[index] - wanted) * (values[index] - wanted);
      length += wanted * wanted;
    }
    worst = std::isfinite(distance) ? std::max(worst, distance / length) : INFINITY;
  }
  return std::sqrt(worst);
}

}  // namespace kamerton::tuner
