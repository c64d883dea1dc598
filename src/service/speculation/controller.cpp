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

double BatchCosts::ratio(int rows) const {
  // The nearest known sizes on each side, and the smallest of all.
  int below = 0;
  int above = 0;
  int smallest = 0;
  double ceiling = 0;  // More rows are never really cheaper.
  for (int other = max_decode_rows; other > 0; --other) {
    if (known(other)) {
      const double own = sizes_.at(other).ratio;
      ceiling = other < rows ? ceiling : ceiling > 0 ? std::min(ceiling, own) : own;
      above = other >= rows ? other : above;
      below = other < rows ? std::max(below, other) : below;
      smallest = other;
    }
  }
  const auto at = [&](int size) { return sizes_.at(size).ratio; };
  const auto usual = [](int size) { return 1 + first_slope * (size - 1); };
  if (above == rows) {
    return ceiling;
  }
  if (above > 0) {
    return below > 0 ? std::min(ceiling, std::lerp(at(below), ceiling,
                                                   1.0 * (rows - below) / (above - below)))
                     : ceiling * usual(rows) / usual(above);
  }
  if (below == smallest) {
    return below > 0 ? at(below) * usual(rows) / usual(below) : usual(rows);
  }
  const double slope = std::max(0.0, at(below) - at(smallest)) / (below - smallest);
  return at(below) + slope / 2 * (rows - below);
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
