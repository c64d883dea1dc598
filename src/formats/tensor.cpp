#include "formats/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "formats/diagnosis.h"

namespace kamerton {

std::int64_t Tensor::rows() const {
  return std::accumulate(shape.begin() + 1, shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::span<const std::byte> Tensor::row_range(std::int64_t first, std::int64_t count) const {
  const std::size_t row_bytes = packed_bytes(format, columns());
  KAMERTON_ASSERT(gap == 0 || first % shape[1] + count <= shape[1]);
  const std::size_t skipped = gap == 0 ? 0 : first / shape[1] * gap;
  return bytes.subspan(first * row_bytes + skipped, count * row_bytes);
}

Tensor Tensor::slice(std::int64_t first, std::int64_t count) const {
  Tensor part{name, format, {columns(), count}, row_range(first, count), storage};
  if (!scales.empty()) {
    KAMERTON_ASSERT(scales.size() == 1 || first % shape[1] + count <= shape[1]);
    part.scales = {scale_of(first)};
  }
  return part;
}

float Tensor::scale_of(std::int64_t row) const {
  return scales.empty() ? 1 : scales[row * std::ssize(scales) / rows()];
}

void Tensor::decode_row(std::int64_t index, std::span<float> weights) const {
  decode_weights(format, row(index).first(packed_bytes(format, weights.size())), weights,
                 scale_of(index));
}

std::vector<float> Tensor::to_floats() const {
  KAMERTON_ASSERT(gap == 0 && scales.size() <= 1);
  std::vector<float> values(elements());
  decode_weights(format, bytes, values, scale_of(0));
  return values;
}

bool holds_draft_head(std::span<const Tensor> tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& tensor) {
    return tensor.name.find(".nextn.") != std::string::npos;
  });
}

void TensorSet::add(Tensor tensor, std::string_view source) {
  if (!positions_.emplace(tensor.name, tensors_.size()).second) {
    throw_corrupt(source, "tensor {} appears twice", quote(tensor.name));
  }
  tensors_.push_back(std::move(tensor));
}

const Tensor* TensorSet::find(std::string_view name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? nullptr : &tensors_[found->second];
}

}  // namespace kamerton
