#pragma once

#include <span>

#include "backends/cuda/cache_memory.h"
#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

/// A LatentAttention op on the device. Its two small matrices are held as halves.
class LatentAttention {
 public:
  LatentAttention(const LatentAttentionOp& op, std::span<float* const> activations,
                  const CacheMemory::Part& cache, Arena& arena);

  void reserve(WorkspaceSize& size, const Settings& settings, int most_rows) const;
  void lower(const Lowering& lowering) const;

 private:
  void enqueue(const Context& context, const ChainLink& link) const;

  LatentLayer layer_;
};

}  // namespace kamerton::cuda
