#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace kamerton::speech {

/// A small matrix of floats, for the products that the host does itself.
class Matrix {
 public:
  /// `weights` is [outputs][inputs].
  Matrix(std::span<const float> weights, std::size_t inputs);

  [[nodiscard]] std::size_t inputs() const { return inputs_; }
  [[nodiscard]] std::size_t outputs() const { return outputs_; }

  /// Adds a product to each row of `sums`, which is [rows][outputs]. Row r's inputs start at
  /// `rows[r * stride]`, so they may overlap the next row's, as a convolution's do.
  void multiply_add(std::span<const float> rows, std::size_t stride, std::span<float> sums) const;

 private:
  std::size_t inputs_;
  std::size_t outputs_;
  std::vector<float> panels_;
};

}  // namespace kamerton::speech
