#pragma once

#include <span>

#include "backends/cuda/cache_memory.h"
#include "backends/cuda/kernels/index.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

/// An Index op on the device.
class Index {
 public:
  Index(const IndexOp& op, std::span<float* const> activations, const CacheMemory::Part& cache,
        const StageLimits& limits, Arena& arena);

  void reserve(WorkspaceSize& size, int most_rows) const;
  void lower(const Lowering& lowering) const;

 private:
  void choose_for_single_rows(const Context& context, const ChainLink& link) const;
  void choose_for_prompts(const Context& context) const;
  void choose(const Context& context, const IndexSlab& slab, const ChainLink& link = {}) const;

  IndexLayer layer_;
  int most_spans_;
  int score_floats_;  ///< Rows choose in slabs whose scores fit in this many.
};

}  // namespace kamerton::cuda
