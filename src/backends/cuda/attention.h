#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/workspace.h"

namespace kamerton::cuda {

/// An Attention op on the device, with its cache.
class Attention {
 public:
  /// Throws UnsupportedError for a head that the kernels cannot take.
  Attention(const AttentionOp& op, std::span<float* const> activations, const StageOptions& options,
            Arena& arena);

  void reserve(WorkspaceSize& size, int most_rows) const;
  void enqueue(const Context& context) const;

  [[nodiscard]] const AttentionLayer& layer() const { return layer_; }

 private:
  AttentionLayer layer_;
};

}  // namespace kamerton::cuda
