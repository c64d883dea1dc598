#include "service/speculation/controller.h"

#include <algorithm>
#include <cmath>

namespace kamerton {
namespace {

/// A ratio that was wrongly high would keep its size from running, so it lasts only this long.
constexpr std::int64_t remembered_batches = 512;
/// What a row adds, before two sizes have been timed.
constexpr double first_slope = 0.08;
constexpr double unit_gain = 0.2;
constexpr double ratio_gain = 0.2;

}  // namespace

void BatchCosts::record(int rows, Seconds time) {
  Size& size = sizes_.at(rows);
  size.runs = std::min(size.runs + 1, warm_ups_ + 1);
  if (size.runs <= warm_ups_) {
    return;
  }
  if (unit_ == Seconds::zero()) {
    unit_ = time / ratio(rows);
  }
  if (known(rows)) {
    const double error = std::clamp(time / (unit_ * size.ratio) - 1, -0.5, 0.5);
    unit_ *= 1 + unit_gain * error;
    // Only a change of size tells a wrong ratio from drift.
    size.ratio *= size.latest == batches_ ? 1 : 1 + ratio_gain * error;
  } else {
    size.ratio = time / unit_;
  }
  size.latest = ++batches_;
}

bool BatchCosts::known(int rows) const {
  return sizes_.at(rows).latest > std::max<std::int64_t>(0, batches_ - remembered_batches);
}

int BatchCosts::nearest_known(int rows, int direction) const {
  for (; rows >= 1 && rows <= max_decode_rows; rows += direction) {
    if (known(rows)) {
      return rows;
    }
  }
  return 0;
}

double BatchCosts::known_ratio(int rows) const {
  double least = sizes_.at(rows).ratio;
  for (int larger = rows + 1; larger <= max_decode_rows; ++larger) {
    least = known(larger) ? std::min(least, sizes_.at(larger).ratio) : least;
  }
  return least;
}

double BatchCosts::ratio(int rows) const {
  const auto usual = [](int size) { return 1 + first_slope * (size - 1); };
  const int below = nearest_known(rows, -1);
  const int above = nearest_known(rows, 1);
  const int smallest = nearest_known(1, 1);
  if (smallest == 0) {
    return usual(rows);
  }
  if (below > 0 && above > below) {
    return std::lerp(known_ratio(below), known_ratio(above),
                     1.0 * (rows - below) / (above - below));
  }
  if (above > 0 || below == smallest) {
    const int nearest = std::max(above, below);
    return known_ratio(nearest) * usual(rows) / usual(nearest);
  }
  // Beyond the known sizes, a row is taken to cost half of what it has so far.
  const double slope = (known_ratio(below) - known_ratio(smallest)) / (below - smallest);
  return known_ratio(below) + slope / 2 * (rows - below);
}

Allotment allot_rows(std::span<const Forecast> forecasts, int rows, int spare_rows,
                     const BatchCosts& costs, Seconds overhead) {
  Allotment best;
  Allotment trial;
  double tokens = rows;
  for (int added = 1; added <= spare_rows; ++added) {
    float likeliest = 0;
    std::size_t taker = 0;
    for (std::size_t index = 0; index < forecasts.size(); ++index) {
      const int depth = trial.drafts.at(index);
      if (depth < forecasts[index].count && forecasts[index].chances.at(depth) > likeliest) {
        likeliest = forecasts[index].chances.at(depth);
        taker = index;
      }
    }
    if (likeliest == 0) {
      break;
    }
    ++trial.drafts.at(taker);
    tokens += likeliest;
    trial.rate = tokens / (costs.of(rows + added) + overhead).count();
    best = trial.rate > best.rate ? trial : best;
  }
  return best;
}

}  // namespace kamerton
