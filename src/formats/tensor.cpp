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
  return {name, format, {columns(), count}, row_range(first, count), storage};
}

std::vector<float> Tensor::to_floats() const {
  KAMERTON_ASSERT(gap == 0);
  std::vector<float> values(elements());
  decode_weights(format, bytes, values);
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
