#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "backends/cuda/kernels/matrix.h"

namespace kamerton::cuda {

/// A tensor and the place where it is to be repacked.
struct Placement {
  const Tensor* tensor;
  Matrix matrix;
};

/// How a tensor lies on a device, with no address yet.
Matrix describe_matrix(const Tensor& tensor);

struct Constant {
  std::byte* address;
  std::vector<std::byte> bytes;
};

/// Bytes that take too long to make for a stage that is only being sized.
struct ComputedConstant {
  std::byte* address;
  std::size_t size;
  std::function<void(std::byte* zeros)> fill;
};

/// Lays a stage out in one allocation, and lists what must be uploaded into it. A stage is laid out
/// twice: first with no memory, which gives its size.
class Arena {
 public:
  Arena() = default;
  /// Weights come first, in the order of their ops, then experts' slots, the cache and scratch, and
  /// last two *landings*. Weights that only pass through the device take those in turns, so one can
  /// be filled while the other is read.
  Arena(std::byte* memory, std::byte* pinned, const Arena& sized)
      : memory_(memory),
        pinned_(pinned),
        sizes_(sized.use_),
        second_landing_(sized.landing_bytes_[0]) {}

  template <typename Value = std::byte>
  Value* scratch(std::size_t count) {
    return reinterpret_cast<Value*>(
        take(count * sizeof(Value), use_.scratch, sizes_.weights + sizes_.experts + sizes_.cache));
  }
  std::byte* cache(std::size_t bytes) {
    return take(bytes, use_.cache, sizes_.weights + sizes_.experts);
  }
  std::byte* expert_slots(std::size_t bytes) { return take(bytes, use_.experts, sizes_.weights); }
  /// Starts the next turn.
  void next_landing();
  std::byte* landing(std::size_t bytes);
  /// In the host's memory.
  std::byte* pinned(std::size_t bytes);

  /// Null for no values.
  template <typename Value>
  Value* constant(const std::vector<Value>& values) {
    return reinterpret_cast<Value*>(constant(std::as_bytes(std::span(values))));
  }

  std::byte* computed(std::size_t bytes, std::function<void(std::byte* zeros)> fill);

  /// Tensors with the same bytes, such as tied embeddings, share one copy.
  Matrix matrix(const Tensor& tensor);
  /// The same, even between the next two.
  Matrix resident_matrix(const Tensor& tensor);

  /// Between these two, matrices lie in the landing: the caller sends them before each use.
  void begin_streamed() { streamed_.emplace(); }
  std::vector<Placement> end_streamed();

  [[nodiscard]] const std::byte* weights() const { return memory_; }
  [[nodiscard]] MemoryUse use() const {
    MemoryUse all = use_;
    all.scratch += landing_bytes_[0] + landing_bytes_[1];
    return all;
  }
  [[nodiscard]] std::span<const Placement> placements() const { return placements_; }
  [[nodiscard]] std::span<const Constant> constants() const { return constants_; }
  [[nodiscard]] std::span<const ComputedConstant> computed_constants() const { return computed_; }

 private:
  std::byte* take(std::size_t bytes, std::uint64_t& account, std::uint64_t region = 0);
  std::byte* constant(std::span<const std::byte> bytes);

  std::byte* memory_ = nullptr;
  std::byte* pinned_ = nullptr;
  MemoryUse sizes_;
  std::uint64_t second_landing_ = 0;  ///< From the first.
  MemoryUse use_;
  std::vector<Placement> placements_;
  std::vector<Constant> constants_;
  std::vector<ComputedConstant> computed_;
  std::optional<std::vector<Placement>> streamed_;
  std::array<std::uint64_t, 2> landing_bytes_{};
  int landing_ = 1;
  std::uint64_t landed_bytes_ = 0;  ///< In this turn.
};

}  // namespace kamerton::cuda
