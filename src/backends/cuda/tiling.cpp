#include "backends/cuda/tiling.h"

#include <limits>

#include "base/error.h"

namespace kamerton::cuda {
namespace {

/// A block's time for each column, in cycles, is (rows + operand_rows) * (tokens + weight_tokens)
/// / rate: unpacking weights and fetching the operand cost as much as that many more of each.
struct KernelCosts {
  double rate;
  int weight_tokens;
  int operand_rows;
};

constexpr KernelCosts int8_costs{.rate = 700, .weight_tokens = 16, .operand_rows = 8};
constexpr KernelCosts wgmma_costs{.rate = 2048, .weight_tokens = 32, .operand_rows = 0};

double estimate_cycles(const Hardware& hardware, const Product& product, int tokens,
                       const Tiling& tiling) {
  const KernelCosts& costs = tiling.layout == OperandLayout::int8 ? int8_costs : wgmma_costs;
  const BlockShape shape = tiling.shape;
  const int blocks = product.bands(shape.rows / tile_rows) * divide_up(tokens, shape.tokens);
  const int waves = divide_up(blocks, hardware.multiprocessors);
  return waves / costs.rate * (shape.rows + costs.operand_rows) *
         (shape.tokens + costs.weight_tokens);
}

}  // namespace

Tiling choose_tiling(const Settings& settings, const Product& product, int tokens) {
  const bool wgmma = settings.prefill == PrefillKernel::wgmma && tokens >= settings.prefill_from;
  if (wgmma && settings.wgmma_shape) {
    return {OperandLayout::swizzled, *settings.wgmma_shape};
  }
  Tiling best;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Tiling& tiling) {
    const double cycles = estimate_cycles(settings.hardware, product, tokens, tiling);
    if (cycles < least) {
      least = cycles;
      best = tiling;
    }
  };
  for (const BlockShape shape : int8_shapes()) {
    if (int8_stage_bytes(shape, product.largest_tile_bytes()) >
        settings.hardware.block_shared_bytes) {
      continue;
    }
    if (shape == settings.int8_shape) {
      return {OperandLayout::int8, shape};
    }
    consider({OperandLayout::int8, shape});
  }
  for (const BlockShape shape : wgmma ? wgmma_shapes() : std::span<const BlockShape>()) {
    consider({OperandLayout::swizzled, shape});
  }
  KAMERTON_ASSERT(best.shape.rows > 0);
  return best;
}

}  // namespace kamerton::cuda
