#pragma once

#include <optional>
#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/kernels/rows.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

/// A Hadamard op on the device.
class Hadamard {
 public:
  Hadamard(const HadamardOp& op, int width, std::span<float* const> activations, Arena& arena);

  void lower(const Lowering& lowering) const;

 private:
  HadamardLayer layer_;
};

/// The Mix op at `index`, on the device.
class Mix {
 public:
  Mix(const Program& program, int index, std::span<float* const> activations);

  void lower(const Lowering& lowering) const {
    lowering.add(MixRows{layer_, lowering.rows, lowering.link(), index_});
  }

 private:
  MixLayer layer_;
  int index_;
};

/// The Spread op at `index`, on the device.
class Spread {
 public:
  Spread(const Program& program, int index, std::span<float* const> activations, Arena& arena);

  void reserve(WorkspaceSize& size, int most_rows) const;
  void lower(const Lowering& lowering) const;

 private:
  SpreadLayer layer_;
  MixLayer sums_;
  std::optional<int> mix_;  ///< As in MixRows.
};

}  // namespace kamerton::cuda
