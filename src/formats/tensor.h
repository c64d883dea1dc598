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

  /// The length of a row: a matrix's input width.
  [[nodiscard]] std::int64_t columns() const { return shape.front(); }
  /// The product of the other dimensions: a matrix's output width.
  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] std::int64_t elements() const { return rows() * columns(); }

  [[nodiscard]] std::span<const std::byte> row(std::int64_t index) const;
  [[nodiscard]] std::vector<float> to_floats() const;
};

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
