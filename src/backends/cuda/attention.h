#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/workspace.h"

namespace kamerton::cuda {

/// An Attention op on the device, with its cache.
class Attention {
 public:
  /// `owner` is an earlier op whose cache this one shares, or null. Throws UnsupportedError for a
  /// head that the kernels cannot take.
  Attention(const AttentionOp& op, std::span<float* const> activations, const StageOptions& options,
            const Attention* owner, Arena& arena);

  void reserve(WorkspaceSize& size, int most_rows) const;
  void enqueue(const Context& context) const;

  [[nodiscard]] const AttentionLayer& layer() const { return layer_; }
  [[nodiscard]] bool owns_cache() const { return owns_cache_; }

 private:
  /// Takes over the deferred sums, if they are this op's input and its kernels can finish them.
  [[nodiscard]] UnfinishedInput take_input(const Context& context) const;

  AttentionLayer layer_;
  bool owns_cache_;
};

}  // namespace kamerton::cuda
