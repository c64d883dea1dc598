#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "program/ops.h"

namespace kamerton::conformance {

inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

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
  RmsNorm norm(int width);

 private:
  std::uint32_t next();

  std::uint64_t state_ = 0;
};

/// A tensor that owns `bytes`.
Tensor make_tensor(WeightFormat format, int rows, int columns, std::vector<std::byte> bytes);

Rope make_rope(RopePairing pairing, int pairs, float magnitude = 1);

}  // namespace kamerton::conformance
