#include "media/vision/patches.h"

#include <cstdint>

#include "base/error.h"

namespace kamerton {
namespace {

/// The place of each patch, in the order of the tower's rows.
void list_patches(Size patches, int merge, std::vector<Place>& places) {
  places.clear();
  for (int top = 0; top < patches.height; top += merge) {
    for (int left = 0; left < patches.width; left += merge) {
      for (int index = 0; index < merge * merge; ++index) {
        places.push_back({0, top + index / merge, left + index % merge});
      }
    }
  }
}

void normalize(const std::uint8_t* __restrict bytes, std::span<const float> scales,
               const float* __restrict offsets, float* __restrict values) {
  for (std::size_t index = 0; index < scales.size(); ++index) {
    values[index] = static_cast<float>(bytes[index]) * scales[index] + offsets[index];
  }
}

}  // namespace

Patcher::Patcher(const VisionTower& tower, ImageRules::Positions positions,
                 const Normalization& normalization)
    : patch_side_(tower.patch_side),
      merge_(tower.merge),
      position_side_(tower.position_side),
      taps_(tower.taps),
      rotates_(tower.rotates),
      positions_(positions) {
  for (int index = 0; index < 3 * patch_side_; ++index) {
    const float deviation = normalization.deviation.at(index % 3);
    scales_.push_back(1 / (255 * deviation));
    offsets_.push_back(-normalization.mean.at(index % 3) / deviation);
  }
}

Size Patcher::tokens_in(const ImageViews::View& view) const {
  const int side = patch_side_ * merge_;
  return {view.size.width / side, view.size.height / side};
}

void Patcher::fill(const Image& copy, const ImageViews::View& view, TowerInput& input) const {
  const Size tokens = tokens_in(view);
  const Size patches{tokens.width * merge_, tokens.height * merge_};
  input.rows = patches.width * patches.height;
  input.inputs.resize(2);
  list_patches(patches, merge_, input.places);
  fill_pixels(copy, view, input.places, input.inputs[0]);
  fill_taps(patches, input.places, input.inputs[1]);
  if (!rotates_) {
    input.places.clear();
  }
}

void Patcher::fill_pixels(const Image& copy, const ImageViews::View& view,
                          std::span<const Place> places, std::vector<float>& pixels) const {
  pixels.resize(places.size() * patch_side_ * scales_.size());
  float* next = pixels.data();
  for (const auto& [time, row, column] : places) {
    const std::size_t top = view.top + row * patch_side_;
    const std::size_t left = view.left + column * patch_side_;
    for (std::size_t y = top; y < top + patch_side_; ++y, next += scales_.size()) {
      normalize(&copy.rgb[3 * (y * copy.width + left)], scales_, offsets_.data(), next);
    }
  }
}

void Patcher::fill_taps(Size patches, std::span<const Place> places,
                        std::vector<float>& taps) const {
  taps.clear();
  if (positions_ == ImageRules::Positions::by_axis) {
    for (const auto& [time, row, column] : places) {
      taps.insert(taps.end(),
                  {static_cast<float>(column), static_cast<float>(position_side_ + row), 1, 1});
    }
    return;
  }
  const auto resample = [&](int count) {
    return positions_ == ImageRules::Positions::antialiased
               ? antialiased_resampling(Filter::bilinear, position_side_, count)
               : corner_aligned_resampling(position_side_, count);
  };
  const Resampling down = resample(patches.height);
  const Resampling across = resample(patches.width);
  KAMERTON_ASSERT(down.taps * across.taps <= taps_);
  taps.resize(places.size() * 2 * taps_);  // Any that are left over have no weight.
  for (float* own = taps.data(); const auto& [time, row, column] : places) {
    for (int tap = 0; tap < down.taps * across.taps; ++tap) {
      const int y = tap / across.taps;
      const int x = tap % across.taps;
      const int entry = (down.first[row] + y) * position_side_ + across.first[column] + x;
      own[tap] = static_cast<float>(entry);
      own[taps_ + tap] = static_cast<float>(down.weights_of(row)[y] * across.weights_of(column)[x]);
    }
    own += std::ptrdiff_t{2} * taps_;
  }
}

}  // namespace kamerton
