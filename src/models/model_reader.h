#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/gguf/metadata.h"
#include "models/rope.h"
#include "program/ops.h"

namespace kamerton {

/// A tensor's shape for people to read, fastest dimension first: "576 x 49152".
std::string format_shape(std::span<const std::int64_t> shape);

/// A family's view of a model file. Keys are given without the family's prefix, and every value and
/// shape is checked as it is read: a fault throws FileError, naming the key or the tensor.
class ModelReader {
 public:
  ModelReader(const Metadata& metadata, std::span<const Tensor> tensors, std::string_view family,
              const RopeOverrides& rope);

  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] const RopeOverrides& rope_overrides() const { return rope_; }
  /// "block_count" becomes "llama.block_count".
  [[nodiscard]] std::string key(std::string_view name) const;

  /// A positive whole number. Without a fallback, the key is required.
  [[nodiscard]] int count(std::string_view name, std::optional<int> fallback = {}) const;
  /// A positive finite number.
  [[nodiscard]] float number(std::string_view name, std::optional<float> fallback = {}) const;
  /// Throws FileError, saying what the key's value must be, unless `condition` holds.
  void require(bool condition, std::string_view name, std::string_view must_be) const;

  [[nodiscard]] bool has_tensor(std::string_view name) const { return tensors_.contains(name); }
  /// A table with a row for each token, which settles the size of the vocabulary.
  Tensor token_table(std::string_view name, int width);
  Tensor matrix(std::string_view name, std::int64_t rows, std::int64_t columns);
  std::vector<float> vector(std::string_view name, std::int64_t length);
  /// `stem`.weight, and `stem`.bias if the file has it.
  Projection projection(const std::string& stem, std::int64_t rows, std::int64_t columns);

  /// Throws UnsupportedError if a tensor was never read: the program would not be the file's model.
  void check_all_used() const;

 private:
  [[nodiscard]] const Tensor& find(std::string_view name) const;
  const Tensor& take(std::string_view name, const std::vector<std::int64_t>& shape);

  const Metadata& metadata_;
  std::string_view family_;
  RopeOverrides rope_;
  std::map<std::string_view, const Tensor*> tensors_;
  std::set<std::string_view> unused_;
};

}  // namespace kamerton
