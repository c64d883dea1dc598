#pragma once

#include <span>
#include <vector>

#include "media/image.h"

namespace kamerton {

struct Size {
  int width = 0;
  int height = 0;

  bool operator==(const Size&) const = default;
};

enum class Filter { bilinear, bicubic, lanczos };

/// How each sample of a resized line comes from `taps` consecutive samples of the original.
struct Resampling {
  int taps = 0;
  std::vector<int> first;
  std::vector<double> weights;  ///< [sample][taps]

  [[nodiscard]] std::span<const double> weights_of(int sample) const {
    return std::span(weights).subspan(static_cast<std::size_t>(sample) * taps, taps);
  }
};

/// Samples are cells that tile the line. Where it shrinks, the filter widens to match, which
/// removes aliasing.
Resampling antialiased_resampling(Filter filter, int from, int to);

/// The most taps that such a resampling has, for `to` samples or more.
int antialiased_taps(Filter filter, int from, int to);

/// Linear, and the first and last samples of both lines coincide.
Resampling corner_aligned_resampling(int from, int to);

/// Antialiased, with the same bytes as torchvision gives on the CPU.
Image resize(const Image& image, Size size, Filter filter);

}  // namespace kamerton
