#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

/// A Linear op on the device.
class Linear {
 public:
  /// `activations` are the addresses of a program's activations. No later op reads a
  /// `spent_input`, so fused passes need not store it.
  Linear(const LinearOp& op, std::span<float* const> activations, bool spent_input, Arena& arena);

  void reserve(WorkspaceSize& size, const Settings& settings, int most_tokens) const;
  void lower(const Lowering& lowering) const;

 private:
  Input input_;
  Product product_;
  bool spent_input_;
};

}  // namespace kamerton::cuda
