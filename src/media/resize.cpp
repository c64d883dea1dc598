// Resizing is two passes, one along each axis, with 16-bit weights and bytes in between. Both use
// one loop, which blends lines of `lanes` bytes and so vectorises whatever the scale. Down the
// image, a line is part of a row. Across it, a line is one pixel of each row of a strip, which has
// been transposed.

#include "media/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <numeric>
#include <utility>

namespace kamerton {
namespace {

constexpr std::size_t channels = 3;
constexpr std::size_t strip_rows = 16;
constexpr std::size_t lanes = strip_rows * channels;

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

int radius_of(Filter filter) {
  return filter == Filter::bilinear ? 1 : filter == Filter::bicubic ? 2 : 3;
}

double filter_at(Filter filter, double offset) {
  const double x = std::abs(offset);
  if (x >= radius_of(filter)) {
    return 0;
  }
  if (filter == Filter::bicubic) {  // Catmull and Rom's.
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
  }
  return filter == Filter::bilinear ? 1 - x : sinc(x) * sinc(x / 3);
}

/// A Resampling whose weights have `precision` bits after the point: as many as fit.
class FixedPointResampling {
 public:
  FixedPointResampling(Filter filter, int from, int to) {
    Resampling exact = antialiased_resampling(filter, from, to);
    const double largest = std::ranges::max(exact.weights);
    while (precision_ < most_precision &&
           std::lround(std::ldexp(largest, precision_ + 1)) <= INT16_MAX) {
      ++precision_;
    }
    for (const double weight : exact.weights) {
      weights_.push_back(static_cast<std::int16_t>(std::lround(std::ldexp(weight, precision_))));
    }
    taps_ = exact.taps;
    first_ = std::move(exact.first);
  }

  /// Writes the `lanes` bytes of one sample, from lines that are `stride` apart.
  void blend(std::size_t sample, const std::uint8_t* lines, std::size_t stride,
             std::uint8_t* __restrict result) const {
    std::array<std::int32_t, lanes> sums;
    sums.fill(1 << (precision_ - 1));
    const std::uint8_t* line = lines + first_[sample] * stride;
    for (const std::int16_t weight : std::span(weights_).subspan(sample * taps_, taps_)) {
      for (std::size_t lane = 0; lane < lanes; ++lane) {
        sums[lane] += weight * static_cast<std::int16_t>(line[lane]);
      }
      line += stride;
    }
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      const auto value = static_cast<std::int16_t>(sums[lane] >> precision_);
      result[lane] = static_cast<std::uint8_t>(std::clamp<std::int16_t>(value, 0, UINT8_MAX));
    }
  }

 private:
  /// It leaves a sum room for 8 bits, a sign and the filter's overshoot.
  static constexpr int most_precision = 22;

  int precision_ = 1;
  std::size_t taps_ = 0;
  std::vector<int> first_;
  std::vector<std::int16_t> weights_;
};

Image blank_image(int width, int height) {
  return {width, height, std::vector<std::uint8_t>(channels * width * height)};
}

/// Copies a block of pixels, each of whose rows becomes a column. Strides are in bytes.
void transpose_pixels(const std::uint8_t* from, std::size_t from_stride, std::uint8_t* to,
                      std::size_t to_stride, std::size_t rows, std::size_t columns) {
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t column = 0; column < columns; ++column) {
      std::memcpy(to + column * to_stride + row * channels,
                  from + row * from_stride + column * channels, channels);
    }
  }
}

Image resize_across(const Image& image, int width, Filter filter) {
  const FixedPointResampling resampling(filter, image.width, width);
  Image result = blank_image(width, image.height);
  const std::size_t from_stride = channels * image.width;
  const std::size_t to_stride = channels * width;
  std::vector<std::uint8_t> strip(lanes * image.width);
  std::vector<std::uint8_t> blended(lanes * width);
  for (std::size_t row = 0; std::cmp_less(row, image.height); row += strip_rows) {
    const std::size_t count = std::min(strip_rows, image.height - row);
    transpose_pixels(&image.rgb[row * from_stride], from_stride, strip.data(), lanes, count,
                     image.width);
    for (std::size_t column = 0; std::cmp_less(column, width); ++column) {
      resampling.blend(column, strip.data(), lanes, &blended[column * lanes]);
    }
    transpose_pixels(blended.data(), lanes, &result.rgb[row * to_stride], to_stride, width, count);
  }
  return result;
}

Image transposed(const Image& image) {
  Image result = blank_image(image.height, image.width);
  transpose_pixels(image.rgb.data(), channels * image.width, result.rgb.data(),
                   channels * image.height, image.height, image.width);
  return result;
}

Image resize_down(const Image& image, int height, Filter filter) {
  const std::size_t stride = channels * image.width;
  if (stride < lanes) {
    return transposed(resize_across(transposed(image), height, filter));
  }
  const FixedPointResampling resampling(filter, image.height, height);
  Image result = blank_image(image.width, height);
  for (std::size_t row = 0; std::cmp_less(row, height); ++row) {
    for (std::size_t next = 0; next < stride; next += lanes) {
      const std::size_t first = std::min(next, stride - lanes);  // The last may overlap.
      resampling.blend(row, &image.rgb[first], stride, &result.rgb[row * stride + first]);
    }
  }
  return result;
}

}  // namespace

int antialiased_taps(Filter filter, int from, int to) {
  const double stretch = std::max(static_cast<double>(from) / to, 1.0);
  return static_cast<int>(std::min<double>(std::ceil(2 * radius_of(filter) * stretch), from));
}

Resampling antialiased_resampling(Filter filter, int from, int to) {
  const double scale = static_cast<double>(from) / to;
  const double stretch = std::max(scale, 1.0);
  const double reach = radius_of(filter) * stretch;
  const int taps = from == to ? 1 : antialiased_taps(filter, from, to);
  Resampling result{.taps = taps, .weights = std::vector(static_cast<std::size_t>(to) * taps, 0.0)};
  for (int sample = 0; sample < to; ++sample) {
    const double center = (sample + 0.5) * scale;
    const int first =
        from == to ? sample
                   : std::clamp(static_cast<int>(std::lround(center - reach)), 0, from - taps);
    result.first.push_back(first);
    const std::span weights =
        std::span(result.weights).subspan(static_cast<std::size_t>(sample) * taps, taps);
    for (int tap = 0; tap < taps; ++tap) {
      weights[tap] = filter_at(filter, (first + tap - center + 0.5) / stretch);
    }
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    std::ranges::for_each(weights, [&](double& weight) { weight /= sum; });
  }
  return result;
}

Resampling corner_aligned_resampling(int from, int to) {
  Resampling result{.taps = std::min(from, 2)};
  for (int sample = 0; sample < to; ++sample) {
    const double place = static_cast<double>(sample) * (from - 1) / std::max(to - 1, 1);
    const int first = std::min(static_cast<int>(place), from - result.taps);
    result.first.push_back(first);
    for (int tap = 0; tap < result.taps; ++tap) {
      result.weights.push_back(filter_at(Filter::bilinear, first + tap - place));
    }
  }
  return result;
}

Image resize(const Image& image, Size size, Filter filter) {
  if (size.width == image.width) {
    return size.height == image.height ? image : resize_down(image, size.height, filter);
  }
  if (size.height == image.height) {
    return resize_across(image, size.width, filter);
  }
  // Across comes first, unless it would widen a very tall image to this many pixels.
  constexpr std::int64_t most_pixels = 1 << 26;
  if (size.width > image.width && std::int64_t{size.width} * image.height > most_pixels) {
    return resize_across(resize_down(image, size.height, filter), size.width, filter);
  }
  return resize_down(resize_across(image, size.width, filter), size.height, filter);
}

}  // namespace kamerton
