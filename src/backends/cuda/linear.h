#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/passes.h"
#include "backends/cuda/terms.h"

namespace kamerton::cuda {

/// A Linear op on the device.
class Linear {
 public:
  /// `activations` are the addresses of a program's activations. No later op reads a
  /// `spent_input`, so fused passes need not store it.
  Linear(const LinearOp& op, const Program& program, std::span<float* const> activations,
         bool spent_input, Arena& arena);

  void reserve(WorkspaceSize& size, const Settings& settings, int most_tokens);
  void lower(const Lowering& lowering) const;

 private:
  void lower_weights(const Lowering& lowering, const Product& whole) const;
  void lower_adapted_rows(const Lowering& lowering) const;
  void lower_adapted_batch(const Lowering& lowering) const;

  Input input_;
  Product product_;
  LinearTerms terms_;
  bool spent_input_;
};

}  // namespace kamerton::cuda
