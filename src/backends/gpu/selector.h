#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backends/gpu/operation.h"

namespace kamerton::gpu {

/// The Select op, and the host's copy of its results.
class Selector final : public Operation {
 public:
  Selector(Resources& resources, const SelectOp& op);

  [[nodiscard]] int vocabulary() const { return vocabulary_; }

  void enqueue(Queue& queue, const DeviceBatch& batch, int rows) const override;
  /// Starts to fetch what `enqueue` will have found.
  void request_results(Queue& queue, const Batch& batch);
  /// Once the queue has finished that.
  std::span<const Prediction> predictions(std::size_t outputs);

 private:
  /// As in kernels/select.cl.
  struct Result {
    int count;
    float log_denominator;
    std::array<Candidate, max_candidates> candidates;
  };

  int vocabulary_;
  float soft_cap_;
  int part_count_;
  Kernel list_parts_;
  Kernel merge_;
  const Buffer& logits_;
  const Buffer& parts_;
  const Buffer& results_;
  std::vector<Result> host_results_;
  std::vector<Prediction> predictions_;
  /// Left untouched, this takes no memory until a caller asks for all the logits.
  std::unique_ptr<float[]> host_logits_;
};

}  // namespace kamerton::gpu
