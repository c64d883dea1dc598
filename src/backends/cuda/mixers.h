#pragma once

#include <span>
#include <vector>

#include "backends/cuda/arena.h"
#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

inline constexpr int max_delta_width = 2048;

/// A ShortConv or Carry op on the device.
class Convolution {
 public:
  Convolution(const ShortConvOp& op, std::span<float* const> activations, StateSlots states,
              const StageLimits& limits, Arena& arena);
  Convolution(const CarryOp& op, std::span<float* const> activations, StateSlots states,
              const StageLimits& limits, Arena& arena);

  [[nodiscard]] const ConvLayer& layer() const { return layer_; }
  [[nodiscard]] bool advances() const { return advances_; }
  void lower(const Lowering& lowering) const;

 private:
  ConvLayer layer_;
  ConvKind kind_;
  bool advances_;
};

/// A DeltaNet op on the device.
class DeltaNet {
 public:
  DeltaNet(const DeltaNetOp& op, std::span<float* const> activations, StateSlots states,
           const StageLimits& limits, Arena& arena);

  [[nodiscard]] const DeltaLayer& layer() const { return layer_; }
  void reserve(WorkspaceSize& size, const StageLimits& limits) const;
  void lower(const Lowering& lowering) const;

 private:
  void enqueue(const Context& context, const ChainLink& link) const;

  DeltaLayer layer_;
};

/// A stage's recurrent ops, as Stage::accept takes them.
class Acceptor {
 public:
  void add(const Convolution& op);
  void add(const DeltaNet& op);
  /// Follows the last `add`.
  void place_tables(Arena& arena);

  /// Returns false if there is nothing to do.
  bool enqueue(Stream& stream, const Segment& kept) const;

 private:
  std::vector<ConvLayer> convolutions_;
  std::vector<DeltaLayer> usual_;
  std::vector<DeltaLayer> unusual_;
  LayerTable<ConvLayer> convolution_table_;
  LayerTable<DeltaLayer> usual_table_;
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
