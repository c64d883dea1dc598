#pragma once

#include <span>

#include "backends/cuda/cache_memory.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

/// A layer with these heads, and as yet no input, mask or cache.
AttentionLayer bind_heads(const Heads& heads, float query_scale, Arena& arena);

/// An Attention op on the device.
class Attention {
 public:
  Attention(const AttentionOp& op, const Program& program, std::span<float* const> activations,
            const CacheMemory::Part& cache, Arena& arena);

  void reserve(WorkspaceSize& size, int most_rows) const;
  void lower(const Lowering& lowering) const { lowering.add(Attend{this, lowering.lookahead}); }
  void enqueue(const Context& context, const UnfinishedInput& unfinished,
               Lookahead lookahead) const;

  [[nodiscard]] const AttentionLayer& layer() const { return layer_; }

 private:
  void enqueue_prompts(const Context& context, const DeviceBatch& batch) const;

  AttentionLayer layer_;
};

}  // namespace kamerton::cuda
