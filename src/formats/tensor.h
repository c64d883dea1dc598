#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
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

}  // namespace kamerton
