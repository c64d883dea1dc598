#pragma once

#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "backends/gpu/kernels/shared.h"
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
  int experts;
  std::vector<Piece> pieces;

  /// If the pieces lie in the host's memory, products read copies of them on the device: some
  /// experts in slots that the matrix keeps, and the rest in landings that all matrices share.
  struct Copies {
    std::vector<Piece> kept;
    std::vector<Piece> landed;
    std::vector<FetchShape> shapes;
    Kernel fetch;
  };
  std::optional<Copies> copies;
};

/// Repacks matrices, and keeps them on the device or on the host.
class MatrixStore {
 public:
  /// Uploads each matrix once, however many ops use it.
  explicit MatrixStore(Resources& resources) : resources_(resources) {}
  /// Leaves matrices in pinned memory, with slots on the device for so many experts of each.
  MatrixStore(Resources& resources, int slots) : resources_(resources), slots_(slots) {}

  /// Empty if the matrices are on the device.
  [[nodiscard]] std::optional<int> slots() const { return slots_; }

  const Matrix& add(const MatrixParts& parts);

 private:
  using Key = std::pair<bool, std::vector<std::pair<const std::byte*, std::size_t>>>;

  Resources& resources_;
  std::optional<int> slots_;
  std::map<Key, Matrix> uploaded_;
  std::deque<Matrix> hosted_;
};

}  // namespace kamerton::gpu
