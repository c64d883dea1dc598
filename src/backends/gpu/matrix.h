#pragma once

#include <map>
#include <utility>
#include <vector>

#include "backends/gpu/resources.h"

namespace kamerton::gpu {

/// Tensors of one format and row length that make one matrix, or one stack of experts.
struct MatrixParts {
  std::vector<Tensor> tensors;
  /// The rows of two tensors take turns, instead of following each other.
  bool paired = false;

  /// As the file holds it.
  [[nodiscard]] std::span<const std::byte> row(int expert, std::int64_t index) const;
  [[nodiscard]] float scale_of(int expert, std::int64_t index) const;
};

/// Rows of floats that are not whole runs get zeros at their end.
int padded_width(std::int64_t columns);

/// A matrix on the device. Its rows lie in *panels*: the first load of each of a panel's rows, then
/// the second of each, and so on. layout.h gives a row's words, and how many make a load.
struct Matrix {
  /// A run of rows, of every expert, that fits one buffer. Each expert's are padded to whole
  /// panels.
  struct Piece {
    const Buffer* buffer;
    int first_row;
    int rows;
    Image image;  ///< Of the buffer, where kernels read through one.
  };

  WeightFormat format;
  int width;  ///< With any padding.
  std::vector<Piece> pieces;
};

/// Repacks and uploads matrices, each once however many ops use it.
class MatrixStore {
 public:
  explicit MatrixStore(Resources& resources) : resources_(resources) {}

  const Matrix& add(const MatrixParts& parts);

 private:
  using Key = std::pair<bool, std::vector<std::pair<const std::byte*, std::size_t>>>;

  Resources& resources_;
  std::map<Key, Matrix> matrices_;
};

}  // namespace kamerton::gpu
