#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "program/ops.h"

namespace kamerton::conformance {

inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

struct DeltaShape {
  int key_heads = 0;
  int key_width = 0;
  int value_heads = 0;
  int value_width = 0;
  /// The heads' decay rates run from one to the other, in equal ratios.
  float weakest_decay = 0.01F;
  float strongest_decay = 2;

  [[nodiscard]] int input_width() const {
    return 2 * (key_heads * key_width + value_heads * (value_width + 1));
  }
};

struct ScanShape {
  int heads = 0;
  int head_width = 0;
  int groups = 0;
  int state_width = 0;
  bool by_state = false;
  /// As in DeltaShape. If `by_state`, they run through each head's state.
  float weakest_decay = 0.05F;
  float strongest_decay = 8;
};

/// Test data that is the same on every platform and in every run.
class Random {
 public:
  /// In [0, count).
  int below(int count);
  float between(float low, float high);
  /// Centred on zero, with a root mean square of `magnitude`.
  std::vector<float> values(std::size_t count, float magnitude = 1);
  /// 0 to count - 1, shuffled.
  std::vector<int> permutation(int count);

  /// A matrix that uses every bit of its format, and keeps a vector's magnitude about the same.
  Tensor matrix(WeightFormat format, int rows, int columns);
  /// `count` such matrices in one tensor.
  Tensor stack(WeightFormat format, int count, int rows, int columns);
  RmsNorm norm(int width);
  ChannelConv conv(int channels, int taps);

  // These ops lack their activations.

  DeltaNetOp delta_net(const DeltaShape& shape, int taps);
  ScanOp scan(const ScanShape& shape);
  /// With two heads for each n from 2 to `longest`, and 2 as its separator.
  NgramOp ngram(WeightFormat format, int columns, int longest);

  std::uint32_t next();

 private:
  std::uint64_t state_ = 0;
};

/// A tensor that owns `bytes`.
Tensor make_tensor(WeightFormat format, int rows, int columns, std::vector<std::byte> bytes);
Tensor make_tensor(std::span<const float> values, int columns);

void append(std::vector<float>& values, std::span<const float> more);

Rope make_rope(RopePairing pairing, int pairs, float magnitude = 1);

}  // namespace kamerton::conformance
