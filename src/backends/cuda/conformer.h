#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/kernels/conformer.h"
#include "backends/cuda/passes.h"

/// A conformer's ops, on the device.
namespace kamerton::cuda {

class Subsample {
 public:
  Subsample(const SubsampleOp& op, std::span<float* const> activations, Arena& arena);

  void lower(const Lowering& lowering) const;

 private:
  SubsampleLayer layer_;
};

class RelativeAttention {
 public:
  RelativeAttention(const RelativeAttentionOp& op, std::span<float* const> activations,
                    Arena& arena);

  void lower(const Lowering& lowering) const;

 private:
  RelativeAttentionLayer layer_;
};

class GluConv {
 public:
  GluConv(const GluConvOp& op, std::span<float* const> activations, Arena& arena);

  void lower(const Lowering& lowering) const;

 private:
  GluConvLayer layer_;
};

}  // namespace kamerton::cuda
