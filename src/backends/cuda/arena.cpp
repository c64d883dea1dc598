#include "backends/cuda/arena.h"

#include <algorithm>
#include <utility>

namespace kamerton::cuda {
namespace {

constexpr std::size_t alignment = 256;

}  // namespace

Matrix describe_matrix(const Tensor& tensor) {
  Matrix matrix{.format = tensor.format,
                .rows = static_cast<int>(tensor.rows()),
                .columns = static_cast<int>(tensor.columns())};
  if (format_info(tensor.format).quantized) {
    matrix.tile_bytes = tile_bytes_of(tensor.format);
    matrix.coded = format_info(tensor.format).coded;
  }
  return matrix;
}

std::byte* Arena::computed(std::size_t bytes, std::function<void(std::byte* zeros)> fill) {
  computed_.push_back({take(bytes, use_.weights), bytes, std::move(fill)});
  return computed_.back().address;
}

Matrix Arena::matrix(const Tensor& tensor) {
  for (const auto& [other, placed] : placements_) {
    if (other->bytes.data() == tensor.bytes.data() && other->format == tensor.format &&
        other->shape == tensor.shape) {
      return placed;
    }
  }
  Matrix matrix = describe_matrix(tensor);
  matrix.data =
      streamed_ ? landing(stored_bytes(matrix)) : take(stored_bytes(matrix), use_.weights);
  (streamed_ ? *streamed_ : placements_).push_back({&tensor, matrix});
  return matrix;
}

Matrix Arena::resident_matrix(const Tensor& tensor) {
  auto streamed = std::exchange(streamed_, std::nullopt);
  const Matrix placed = matrix(tensor);
  streamed_ = std::move(streamed);
  return placed;
}

std::vector<Placement> Arena::end_streamed() {
  return std::exchange(streamed_, std::nullopt).value_or(std::vector<Placement>());
}

void Arena::next_landing() {
  landing_ = 1 - landing_;
  landed_bytes_ = 0;
}

std::byte* Arena::landing(std::size_t bytes) {
  std::byte* address = take(bytes, landed_bytes_, sizes_.total() + landing_ * second_landing_);
  landing_bytes_.at(landing_) = std::max(landing_bytes_.at(landing_), landed_bytes_);
  return address;
}

std::byte* Arena::pinned(std::size_t bytes) {
  std::byte* address = pinned_ != nullptr ? pinned_ + use_.pinned : nullptr;
  use_.pinned += round_up(bytes, alignment);
  return address;
}

std::byte* Arena::take(std::size_t bytes, std::uint64_t& account, std::uint64_t region) {
  std::byte* address = memory_ != nullptr ? memory_ + region + account : nullptr;
  account += round_up(bytes, alignment);
  return address;
}

std::byte* Arena::constant(std::span<const std::byte> bytes) {
  if (bytes.empty()) {
    return nullptr;
  }
  std::byte* address = take(bytes.size(), use_.weights);
  constants_.push_back({address, {bytes.begin(), bytes.end()}});
  return address;
}

}  // namespace kamerton::cuda
