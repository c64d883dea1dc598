#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/workspace.h"

namespace kamerton::cuda {

/// A ShortConv op on the device, with its state.
class ShortConv {
 public:
  ShortConv(const ShortConvOp& op, std::span<float* const> activations, const StageLimits& limits,
            Arena& arena);

  void enqueue(const Context& context) const;

  [[nodiscard]] StateSlots states() const { return layer_.states; }

 private:
  ConvLayer layer_;
  bool centered_;
};

/// A DeltaNet op on the device, with its state.
class DeltaNet {
 public:
  /// Throws UnsupportedError for a head that the kernels cannot take.
  DeltaNet(const DeltaNetOp& op, std::span<float* const> activations, const StageLimits& limits,
           Arena& arena);

  void reserve(WorkspaceSize& size, const StageLimits& limits) const;
  void enqueue(const Context& context) const;

  [[nodiscard]] StateSlots states() const { return layer_.conv.states; }

 private:
  DeltaLayer layer_;
};

/// A Norm op on the device.
class Norm {
 public:
  Norm(const NormOp& op, std::span<float* const> activations, Arena& arena);

  void enqueue(const Context& context, int rows) const;

 private:
  NormLayer layer_;
};

}  // namespace kamerton::cuda
