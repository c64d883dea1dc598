#include "backends/cpu/rotations.h"

#include <cmath>

namespace kamerton::cpu {
namespace {

template <std::size_t Stride>
void rotate_pairs(float* __restrict firsts, float* __restrict seconds, const float* factors,
                  std::size_t pairs) {
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    const float first = firsts[pair * Stride];
    const float second = seconds[pair * Stride];
    firsts[pair * Stride] = first * factors[pair] - second * factors[pairs + pair];
    seconds[pair * Stride] = first * factors[pairs + pair] + second * factors[pair];
  }
}

}  // namespace

Rotations::Rotations(const Rope& rope, int max_rows)
    : rope_(rope), places_(max_rows), factors_(2 * rope.frequencies.size() * max_rows) {
  stale_rows_.reserve(max_rows);
}

bool Rotations::serves(const Rope& rope) const {
  return rope.pairing == rope_.pairing && rope.magnitude == rope_.magnitude &&
         rope.offset == rope_.offset && rope.frequencies == rope_.frequencies &&
         rope.axes == rope_.axes;
}

void Rotations::update(const Context& context) {
  if (factors_.empty()) {
    return;
  }
  stale_rows_.clear();
  const bool placed = !rope_.axes.empty() && !context.batch.places.empty();
  for (const Segment& segment : context.batch.segments) {
    for (int index = 0; index < segment.rows; ++index) {
      const int row = segment.first_row + index;
      const int position = segment.position + index;
      const Place place = placed ? context.batch.places[row] : Place{position, position, position};
      if (places_[row] != place) {
        places_[row] = place;
        stale_rows_.push_back(row);
      }
    }
  }
  context.for_each(static_cast<int>(stale_rows_.size()), [&](int task, std::byte* /*scratch*/) {
    const int row = stale_rows_[task];
    compute(places_[row].value(), &factors_[2 * rope_.frequencies.size() * row]);
  });
}

void Rotations::compute(const Place& place, float* factors) const {
  const std::size_t pairs = rope_.frequencies.size();
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    const int position = place[rope_.axes.empty() ? 0 : rope_.axes[pair]];
    // In single precision the angle would be off by a hundredth at long contexts.
    const double angle = (position + rope_.offset) * static_cast<double>(rope_.frequencies[pair]);
    factors[pair] = static_cast<float>(std::cos(angle) * rope_.magnitude);
    factors[pairs + pair] = static_cast<float>(std::sin(angle) * rope_.magnitude);
  }
}

void Rotations::rotate_at(const Place& place, float* head, float* scratch) const {
  compute(place, scratch);
  apply(scratch, head);
}

void Rotations::apply(const float* factors, float* head) const {
  const std::size_t pairs = rope_.frequencies.size();
  if (rope_.pairing == RopePairing::adjacent) {
    rotate_pairs<2>(head, head + 1, factors, pairs);
  } else {
    rotate_pairs<1>(head, head + pairs, factors, pairs);
  }
}

}  // namespace kamerton::cpu
