#pragma once

#include <span>
#include <vector>

#include "backends/gpu/device_batch.h"
#include "backends/gpu/kernels/shared.h"

namespace kamerton::gpu {

/// The terms of an op's matrices. Each adapter's are joined, with zeros to give every matrix the
/// same rank, so that one launch reduces the input for all of them, and one expands it for each
/// launch of the op's own product.
class LowRank {
 public:
  /// `on_outputs` says that the op follows KeepOutputs.
  LowRank(Resources& resources, const LinearOp& op, int most_tokens, bool on_outputs);
  LowRank(Resources& resources, const EmbedOp& op, int most_tokens);

  /// Prepares `expand` for consecutive matrices, whose rows follow each other or, if `paired`, take
  /// turns. Results are numbered from 0, in the order of these calls.
  void add_result(Resources& resources, int first_matrix, int count, bool paired);

  [[nodiscard]] bool empty() const { return adapters_.empty(); }
  [[nodiscard]] bool is_used_by(const Batch& batch) const;
  /// A table takes the batch's tokens, and empty buffers.
  void reduce(Queue& queue, const DeviceBatch& batch, int tokens, const Buffer& norm,
              const Buffer& input) const;
  /// Makes `sums`, which is [token][output], the result plus `bias`, or with null adds it to them.
  void expand(Queue& queue, const DeviceBatch& batch, int tokens, int result, const Buffer* bias,
              const Buffer& sums) const;

 private:
  struct Terms {
    std::span<const LowRankTerm> terms;
    int outputs = 0;
  };

  struct Adapter {
    LowRankShape shape;
    WeightFormat format;
    const Buffer* down;
    const Buffer* factors;
    std::vector<const Buffer*> ups;  ///< By result.
    Kernel reduce;
    Kernel expand;
  };

  struct Result {
    int outputs;
    const Buffer* matrices;
  };

  /// `shape` has what the adapters share, and `scale` multiplies every term.
  void add_adapters(Resources& resources, LowRankShape shape, float scale, int most_tokens);
  /// Calls `function(term, component)` for each of the adapter's terms on a matrix, with the first
  /// of that matrix's components that it takes. Returns how many they take.
  int for_each_term(int adapter, int matrix, const auto& function) const;

  bool table_;
  std::vector<Terms> matrices_;
  std::vector<Adapter> adapters_;
  std::vector<Result> results_;
  const Buffer* reduced_ = nullptr;
};

}  // namespace kamerton::gpu
