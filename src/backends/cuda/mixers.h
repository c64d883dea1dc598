#pragma once

#include <span>
#include <vector>

#include "backends/cuda/arena.h"
#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/kernels/selective_scan.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

inline constexpr int max_delta_width = 2048;

/// Some columns of an activation. An arena that only sizes a stage gives no addresses.
ColumnView view_of(Columns columns, const Program& program, std::span<float* const> activations);

/// A ShortConv, SiluConv or Carry op on the device.
class Convolution {
 public:
  Convolution(const ShortConvOp& op, std::span<float* const> activations, StateSlots states,
              const StageLimits& limits, Arena& arena);
  Convolution(const SiluConvOp& op, const Program& program, std::span<float* const> activations,
              StateSlots states, const StageLimits& limits, Arena& arena);
  Convolution(const CarryOp& op, std::span<float* const> activations, StateSlots states,
              const StageLimits& limits, Arena& arena);

  [[nodiscard]] const ConvLayer& layer() const { return layer_; }
  [[nodiscard]] ConvKind kind() const { return kind_; }
  [[nodiscard]] bool advances() const { return advances_; }
  void lower(const Lowering& lowering) const { lowering.add(Convolve{this, lowering.link()}); }
  void enqueue(const Context& context, const ChainLink& link) const;

 private:
  ConvLayer layer_;
  ConvKind kind_;
  bool advances_;
};

/// A Scan op on the device.
class Scan {
 public:
  Scan(const ScanOp& op, const Program& program, std::span<float* const> activations,
       StateSlots states, const StageLimits& limits, Arena& arena);

  [[nodiscard]] const ScanLayer& layer() const { return layer_; }
  /// Whether it can run that op, which comes just before it, for a decode batch.
  [[nodiscard]] bool can_absorb(const Convolution& op) const;
  /// The same for one that comes just after it, and one row.
  [[nodiscard]] bool can_absorb(const NormLayer& norm) const;
  void lower(const Lowering& lowering) const { lowering.add(ScanRows{this, lowering.link()}); }
  void enqueue(const Context& context, const ScanRows& pass) const;

 private:
  ScanLayer layer_;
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
  void add(const Scan& op);
  void add(const DeltaNet& op);
  /// Follows the last `add`.
  void place_tables(Arena& arena);

  /// Returns false if there is nothing to do.
  bool enqueue(Stream& stream, const Segment& kept) const;

 private:
  /// Layers that resemble each other.
  struct Scans {
    std::vector<ScanLayer> layers;
    LayerTable<ScanLayer> table;
  };

  std::vector<ConvLayer> convolutions_;
  std::vector<Scans> scans_;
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
