#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <span>
#include <vector>

#include "program/ops.h"

namespace kamerton::tuner {

/// Weights for the miniature, which are the same in every run.
class RandomWeights {
 public:
  /// A matrix of `width` columns keeps a vector's size about the same.
  // NOLINTNEXTLINE(bugprone-random-generator-seed): every check is to be the same.
  RandomWeights(std::span<const WeightFormat> formats, int width)
      : formats_(formats), width_(width) {}

  [[nodiscard]] std::span<const WeightFormat> formats() const { return formats_; }

  Tensor matrix(std::vector<std::int64_t> shape, WeightFormat format);
  /// The formats take turns.
  Tensor matrix(std::vector<std::int64_t> shape);
  /// With a root mean square of `size`.
  std::vector<float> values(std::size_t count, float size = 1);
  RmsNorm norm(int columns);
  ChannelConv conv(int channels, int taps = 4);

 private:
  std::vector<std::byte> draw_blocks(const FormatInfo& format);

  std::span<const WeightFormat> formats_;
  int width_;
  std::size_t turn_ = 0;
  std::minstd_rand random_;
  std::map<WeightFormat, std::vector<std::byte>> blocks_;
};

}  // namespace kamerton::tuner
