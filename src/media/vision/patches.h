#pragma once

#include <array>
#include <vector>

#include "media/vision/image_projector.h"

namespace kamerton {

/// Turns views into a VisionTower's inputs.
class Patcher {
 public:
  /// A channel's byte b becomes (b / 255 - mean) / deviation.
  struct Normalization {
    std::array<float, 3> mean;
    std::array<float, 3> deviation;
  };

  Patcher(const VisionTower& tower, ImageRules::Positions positions,
          const Normalization& normalization);

  /// A view's size in tokens. Pixels past the last whole one are not seen.
  [[nodiscard]] Size tokens_in(const ImageViews::View& view) const;
  void fill(const Image& copy, const ImageViews::View& view, TowerInput& input) const;

 private:
  void fill_pixels(const Image& copy, const ImageViews::View& view, std::span<const Place> places,
                   std::vector<float>& pixels) const;
  void fill_taps(Size patches, std::span<const Place> places, std::vector<float>& taps) const;

  int patch_side_;
  int merge_;
  int position_side_;
  int taps_;
  bool rotates_;
  ImageRules::Positions positions_;
  /// For each value in one row of a patch.
  std::vector<float> scales_;
  std::vector<float> offsets_;
};

}  // namespace kamerton
