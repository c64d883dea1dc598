#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

inline constexpr int max_delta_width = 2048;

/// A ShortConv op on the device.
class ShortConv {
 public:
  ShortConv(const ShortConvOp& op, std::span<float* const> activations, StateSlots states,
            Arena& arena);

  void lower(const Lowering& lowering) const;

 private:
  ConvLayer layer_;
  bool centered_;
};

/// A DeltaNet op on the device.
class DeltaNet {
 public:
  DeltaNet(const DeltaNetOp& op, std::span<float* const> activations, StateSlots states,
           const StageLimits& limits, Arena& arena);

  void reserve(WorkspaceSize& size, const StageLimits& limits) const;
  void lower(const Lowering& lowering) const;

 private:
  void enqueue(const Context& context, const ChainLink& link) const;

  DeltaLayer layer_;
};

/// A Norm op on the device.
class Norm {
 public:
  Norm(const NormOp& op, std::span<float* const> activations, Arena& arena);

  void lower(const Lowering& lowering) const {
    lowering.add(Normalize{layer_, lowering.rows, lowering.link()});
  }

 private:
  NormLayer layer_;
};

}  // namespace kamerton::cuda
