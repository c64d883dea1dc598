#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "backends/cpu/expert_slots.h"
#include "backends/cpu/packed_weights.h"
#include "backends/cpu/products.h"

namespace kamerton::cpu {

/// Consecutive *slots*, or rows of input, that are multiplied by one matrix of a stack.
struct Group {
  int matrix = 0;
  int first_slot = 0;
  int slots = 0;
  std::size_t first_input = 0;  ///< Its place among the prepared inputs, with their padding.
};

/// A tensor with a matrix for each expert or head. Without a cache they are packed as one, so
/// unless a matrix has a whole number of bands, it shares its first and last with its neighbours.
class Stack {
 public:
  /// What one of its bands holds of a matrix.
  struct BandRows {
    int first = 0;    ///< In the matrix.
    int count = 0;    ///< Not positive if it holds none.
    int skipped = 0;  ///< The band's rows before those.
  };

  /// The matrices go among `weights`, unless there is a `cache`.
  Stack(const Tensor& tensor, std::span<const float> bias, const Settings& settings,
        PackedWeights& weights, const ExpertSlots* cache = nullptr)
      : tensor_(tensor),
        stacked_(cache == nullptr ? &weights.add(tensor) : nullptr),
        cache_(cache),
        bias_(bias),
        products_(settings, tensor.format),
        columns_(static_cast<int>(tensor.shape[0])),
        rows_(static_cast<int>(tensor.shape[1])),
        input_bytes_(round_up(products_.row_bytes(columns_), cache_line_bytes)) {}

  [[nodiscard]] int rows() const { return rows_; }
  /// The most that any matrix touches.
  [[nodiscard]] int bands() const {
    return divide_up(rows_ + band_rows - std::gcd(rows_, band_rows), band_rows);
  }
  [[nodiscard]] BandRows rows_in(int matrix, int band) const {
    const int start = band * band_rows - first_row(matrix) % band_rows;
    const int first = std::max(start, 0);
    return {first, std::min(start + band_rows, rows_) - first, first - start};
  }
  /// Of one slot.
  [[nodiscard]] std::size_t input_bytes() const { return input_bytes_; }
  /// The floats that a band's sums need. An epilogue reads whole vectors, even from their middle.
  [[nodiscard]] static std::size_t sum_floats(std::size_t slots) {
    return round_up(slots, token_padding) * band_rows + panel_rows;
  }
  /// Null if there is none.
  [[nodiscard]] const float* bias(int matrix, int row) const {
    return bias_.empty() ? nullptr : &bias_[static_cast<std::size_t>(matrix) * rows_ + row];
  }

  void prepare(const float* row, const Group& group, int slot, std::byte* inputs) const {
    products_.kernel(group.slots).prepare(row, columns_, input(group, slot, inputs));
  }

  /// `task` has all but its band and input.
  void multiply(const Group& group, int band, std::byte* inputs, ProductTask task) const {
    const PackedMatrix& matrix =
        cache_ == nullptr ? *stacked_ : cache_->matrix(group.matrix, tensor_);
    task.band = matrix.band(first_row(group.matrix) / band_rows + band);
    task.input = input(group, group.first_slot, inputs);
    products_.kernel(group.slots).multiply(task);
  }

 private:
  /// Where a matrix's rows start in what is packed.
  [[nodiscard]] int first_row(int matrix) const { return cache_ == nullptr ? matrix * rows_ : 0; }

  [[nodiscard]] PreparedInput input(const Group& group, int slot, std::byte* inputs) const {
    return products_.input(inputs + group.first_input * input_bytes_, group.slots,
                           slot - group.first_slot);
  }

  const Tensor& tensor_;
  const PackedMatrix* stacked_;
  const ExpertSlots* cache_;
  std::span<const float> bias_;
  Products products_;
  int columns_;
  int rows_;
  std::size_t input_bytes_;
};

}  // namespace kamerton::cpu
