#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/workspace.h"

namespace kamerton::cuda {

/// A Linear op on the device.
class Linear {
 public:
  /// `activations` are the addresses of a program's activations.
  Linear(const LinearOp& op, std::span<float* const> activations, Arena& arena);

  void reserve(WorkspaceSize& size, const Settings& settings, int most_tokens) const;
  void enqueue(const Context& context, int tokens) const;

 private:
  Input input_;
  Product product_;
};

}  // namespace kamerton::cuda
