#pragma once

#include <span>

#include "backends/cuda/arena.h"
#include "backends/cuda/kernels/rows.h"
#include "backends/cuda/passes.h"

namespace kamerton::cuda {

/// An op on the device that is one kernel, and takes each row by itself.
template <typename Layer>
struct RowMap {
  Layer layer;

  void lower(const Lowering& lowering) const {
    lowering.add([this, rows = lowering.rows, link = lowering.link()](const Context& context) {
      map_rows(context.stream, layer, rows, link);
    });
  }
};

using Hadamard = RowMap<HadamardLayer>;
using Mix = RowMap<MixLayer>;
using Spread = RowMap<SpreadLayer>;

Hadamard bind_hadamard(const HadamardOp& op, int width, std::span<float* const> activations,
                       Arena& arena);
/// In these two, `width` is that of a stream.
Mix bind_mix(const MixOp& op, int width, std::span<float* const> activations);
Spread bind_spread(const SpreadOp& op, int width, std::span<float* const> activations,
                   Arena& arena);

}  // namespace kamerton::cuda
