#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/kernels/select.h"

namespace kamerton::cuda {

/// The host's memory for what Select yields for one batch.
class Results {
 public:
  Results(int most_outputs, int vocabulary);

  /// Select's kernels write here.
  [[nodiscard]] SelectResult* selected() const {
    return reinterpret_cast<SelectResult*>(selected_.get());
  }

  /// Enqueues copies of those logits that the outputs ask for.
  void request(Stream& stream, const float* logits, std::span<const OutputRequest> outputs);
  /// Once the stream has got that far.
  std::span<const Prediction> collect();

 private:
  std::size_t vocabulary_;
  PinnedBuffer selected_;
  /// A copy to here is faster, and does not make the host wait, but few rows fit.
  std::size_t pinned_floats_;
  PinnedBuffer pinned_logits_;
  /// Left untouched, this takes no memory until a caller asks for more logits than that.
  std::unique_ptr<float[]> logits_;  // NOLINT(modernize-avoid-c-arrays)
  std::vector<Prediction> predictions_;
};

}  // namespace kamerton::cuda
