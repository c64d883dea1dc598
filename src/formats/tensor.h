#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/quant/weight_format.h"

namespace kamerton {

class Storage;

/// A view of stored weights. Copies share the bytes and keep them alive.
struct Tensor {
  std::string name;
  WeightFormat format = WeightFormat::f32;
  std::vector<std::int64_t> shape;  ///< Fastest dimension first, as in GGUF.
  std::span<const std::byte> bytes;
  std::shared_ptr<const Storage> storage;
  /// Bytes of another tensor that lie after each matrix of a stack, where a file interleaves two
  /// stacks. `bytes` then spans the gaps too, and `shape[1]` is a multiple of `rows_between_gaps`.
  std::size_t gap = 0;
  /// Empty, or in a `scaled` format a factor of the weights, for each matrix of a stack.
  std::vector<float> scales;

  static constexpr int rows_between_gaps = 32;

  /// The length of a row: a matrix's input width.
  [[nodiscard]] std::int64_t columns() const { return shape.front(); }
  /// The product of the other dimensions: a matrix's output width.
  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] std::int64_t elements() const { return rows() * columns(); }

  /// The size of the weights, without any gaps.
  [[nodiscard]] std::size_t size_bytes() const { return packed_bytes(format, elements()); }

  [[nodiscard]] std::span<const std::byte> row(std::int64_t index) const {
    return row_range(index, 1);
  }
  /// Consecutive rows, which must have no gap among them.
  [[nodiscard]] std::span<const std::byte> row_range(std::int64_t first, std::int64_t count) const;
  /// Those rows as a matrix. They must share their scale.
  [[nodiscard]] Tensor slice(std::int64_t first, std::int64_t count) const;

  [[nodiscard]] float scale_of(std::int64_t row) const;
  /// Decodes the first blocks of a row, or all of them.
  void decode_row(std::int64_t index, std::span<float> weights) const;
  [[nodiscard]] std::vector<float> to_floats() const;
};

/// Whether a GGUF file's tensors include a head for multi-token prediction (MTP).
bool holds_draft_head(std::span<const Tensor> tensors);

/// Tensors with distinct names, in the order they were added.
class TensorSet {
 public:
  /// Throws FileError, naming the file `source`, if the name is taken.
  void add(Tensor tensor, std::string_view source);

  [[nodiscard]] std::span<const Tensor> all() const { return tensors_; }
  /// Null if there is no such tensor.
  [[nodiscard]] const Tensor* find(std::string_view name) const;

 private:
  std::vector<Tensor> tensors_;
  std::map<std::string, std::size_t, std::less<>> positions_;
};

}  // namespace kamerton
