#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/kernels/media.h"
#include "backends/cuda/passes.h"

/// The ops of program/ops/media.h, on the device.
namespace kamerton::cuda {

class Splice {
 public:
  Splice(const SpliceOp& op, const Program& program, std::span<float* const> activations);

  void lower(const Lowering& lowering) const;

 private:
  SpliceLayer layer_;
};

class Gather {
 public:
  Gather(const GatherOp& op, const Program& program, std::span<float* const> activations,
         Arena& arena);

  void lower(const Lowering& lowering) const;

 private:
  GatherLayer layer_;
};

class Fold {
 public:
  Fold(const FoldOp& op, const Program& program, std::span<float* const> activations);

  void lower(const Lowering& lowering) const;

 private:
  FoldLayer layer_;
  int rows_;
};

class Pointwise {
 public:
  Pointwise(const PointwiseOp& op, const Program& program, std::span<float* const> activations,
            Arena& arena);

  void lower(const Lowering& lowering) const;

 private:
  PointwiseLayer layer_;
};

}  // namespace kamerton::cuda
