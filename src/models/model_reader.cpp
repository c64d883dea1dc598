#include "models/model_reader.h"

#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "formats/diagnosis.h"

namespace kamerton {
namespace {

/// Keeps sums of a few widths, and contexts rounded up to pages, within an int.
constexpr int max_count = std::numeric_limits<int>::max() / 8;

/// Ignores trailing dimensions of one, which some writers keep and others drop.
bool same_shape(std::vector<std::int64_t> left, std::vector<std::int64_t> right) {
  const std::size_t rank = std::max(left.size(), right.size());
  left.resize(rank, 1);
  right.resize(rank, 1);
  return left == right;
}

}  // namespace

ModelReader::ModelReader(const Metadata& metadata, std::span<const Tensor> tensors,
                         std::string_view family, const RopeOverrides& rope)
    : metadata_(metadata), family_(family), rope_(rope) {
  for (const Tensor& tensor : tensors) {
    tensors_.emplace(tensor.name, &tensor);
    unused_.insert(tensor.name);
  }
}

std::string ModelReader::key(std::string_view name) const {
  return fmt::format("{}.{}", family_, name);
}

int ModelReader::count(std::string_view name, std::optional<int> fallback) const {
  if (fallback && !metadata_.contains(key(name))) {
    return *fallback;
  }
  const auto value = metadata_.get<std::int64_t>(key(name));
  require(value >= 1 && value <= max_count, name, fmt::format("from 1 to {}", max_count));
  return static_cast<int>(value);
}

float ModelReader::number(std::string_view name, std::optional<float> fallback) const {
  if (fallback && !metadata_.contains(key(name))) {
    return *fallback;
  }
  const auto value = metadata_.get<float>(key(name));
  require(std::isfinite(value) && value > 0, name, "a positive number");
  return value;
}

void ModelReader::require(bool condition, std::string_view name, std::string_view must_be) const {
  if (!condition) {
    const MetadataEntry* entry = metadata_.entry(key(name));
    throw_corrupt(metadata_.source(), "{} is {}, but must be {}", key(name),
                  entry != nullptr ? entry->summary() : "absent", must_be);
  }
}

Tensor ModelReader::token_table(std::string_view name, int width) {
  const MetadataEntry* tokens = metadata_.entry("tokenizer.ggml.tokens");
  const std::int64_t rows =
      tokens != nullptr ? static_cast<std::int64_t>(tokens->count) : find(name).rows();
  if (rows < 1 || rows > max_count) {
    throw_corrupt(metadata_.source(), "its vocabulary has {} tokens", rows);
  }
  return matrix(name, rows, width);
}

Tensor ModelReader::matrix(std::string_view name, std::int64_t rows, std::int64_t columns) {
  Tensor tensor = take(name, {columns, rows});
  tensor.shape = {columns, rows};
  return tensor;
}

std::vector<float> ModelReader::vector(std::string_view name, std::int64_t length) {
  return take(name, {length}).to_floats();
}

Projection ModelReader::projection(const std::string& stem, std::int64_t rows,
                                   std::int64_t columns) {
  Projection result{.weights = matrix(stem + ".weight", rows, columns)};
  if (has_tensor(stem + ".bias")) {
    result.bias = vector(stem + ".bias", rows);
  }
  return result;
}

void ModelReader::check_all_used() const {
  if (!unused_.empty()) {
    throw UnsupportedError(
        "{} has {} tensor(s) that are no part of a {} model as Kamerton runs it, such as {}; use "
        "a plain text model of this family",
        metadata_.source(), unused_.size(), family_, quote(*unused_.begin()));
  }
}

const Tensor& ModelReader::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw FileError("{} lacks the tensor {}, which a {} model needs; download or convert it again",
                    metadata_.source(), name, family_);
  }
  return *found->second;
}

const Tensor& ModelReader::take(std::string_view name, const std::vector<std::int64_t>& shape) {
  const Tensor& tensor = find(name);
  if (!same_shape(tensor.shape, shape)) {
    throw_corrupt(metadata_.source(), "the tensor {} has the shape {}, but the metadata implies {}",
                  name, format_shape(tensor.shape), format_shape(shape));
  }
  unused_.erase(name);
  return tensor;
}

std::string format_shape(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t length : shape) {
    text.append(text.empty() ? "" : " x ").append(std::to_string(length));
  }
  return text;
}

}  // namespace kamerton
