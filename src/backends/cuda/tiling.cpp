#include "backends/cuda/tiling.h"

#include <algorithm>
#include <optional>

namespace kamerton::cuda {
namespace {

/// A block's cycles for each column are (rows + operand_rows) * (tokens + weight_tokens) / rate:
/// fetching the operand and unpacking the weights cost as much as that many more of each.
struct KernelCosts {
  double rate;
  int operand_rows;
  int weight_tokens;
};

constexpr KernelCosts int8_costs{.rate = 450, .operand_rows = 8, .weight_tokens = 16};
constexpr KernelCosts wgmma_costs{.rate = 2048, .operand_rows = 0, .weight_tokens = 56};
/// With 128 rows, too few warps are left to hide the unpacking behind so few tokens.
constexpr int narrow_tokens = 64;
constexpr double narrow_penalty = 1.4;

constexpr int max_splits = 16;
/// Summing splits takes another kernel, and a round trip through L2.
constexpr double finish_cycles = 4000;
constexpr double partial_floats_per_cycle = 300;

double estimate_cycles(const Hardware& hardware, const Product& product, int tokens,
                       const Tiling& tiling) {
  const auto& [layout, shape, splits] = tiling;
  const KernelCosts& costs = layout == OperandLayout::int8 ? int8_costs : wgmma_costs;
  const int blocks =
      product.bands(shape.rows / tile_rows) * divide_up(tokens, shape.tokens) * splits;
  const int waves = divide_up(blocks, hardware.multiprocessors);
  const int columns = divide_up(product.parts[0].matrix.column_tiles(), splits) * tile_columns;
  double cycles = waves / costs.rate * columns * (shape.rows + costs.operand_rows) *
                  (shape.tokens + costs.weight_tokens);
  if (layout == OperandLayout::swizzled && shape == BlockShape{128, narrow_tokens}) {
    cycles *= narrow_penalty;
  }
  if (splits > 1) {
    cycles += finish_cycles + 1 / partial_floats_per_cycle * splits * tokens * product.rows();
  }
  return cycles;
}

/// Keeps the quickest of the tilings that it is shown.
class Search {
 public:
  Search(const Hardware& hardware, const Product& product, int tokens)
      : hardware_(hardware), product_(product), tokens_(tokens) {}

  void try_int8(BlockShape shape) {
    if (int8_stage_bytes(shape, product_.largest_tile_bytes()) <= hardware_.block_shared_bytes) {
      consider({OperandLayout::int8, shape});
    }
  }

  void try_wgmma(BlockShape shape) {
    const auto room = static_cast<int>(split_floats(hardware_) / tokens_ / product_.rows());
    const int most = std::min({max_splits, room, product_.parts[0].matrix.column_tiles()});
    for (int splits = 1; splits <= std::max(most, 1); ++splits) {
      consider({OperandLayout::swizzled, shape, splits});
    }
  }

  [[nodiscard]] const std::optional<Tiling>& best() const { return best_; }

 private:
  void consider(const Tiling& tiling) {
    const double cycles = estimate_cycles(hardware_, product_, tokens_, tiling);
    if (!best_ || cycles < least_cycles_) {
      least_cycles_ = cycles;
      best_ = tiling;
    }
  }

  const Hardware& hardware_;
  const Product& product_;
  int tokens_;
  std::optional<Tiling> best_;
  double least_cycles_ = 0;
};

}  // namespace

Tiling choose_tiling(const Settings& settings, const Product& product, int tokens) {
  const bool wgmma = settings.prefill == PrefillKernel::wgmma && tokens >= settings.prefill_from;
  Search search(settings.hardware, product, tokens);
  if (wgmma && settings.wgmma_shape) {
    search.try_wgmma(*settings.wgmma_shape);
  } else if (settings.int8_shape) {
    search.try_int8(*settings.int8_shape);
  }
  // A picked shape can be too large for the shared memory, in a wide format.
  if (!search.best()) {
    for (const BlockShape shape : wgmma ? wgmma_shapes() : int8_shapes()) {
      wgmma ? search.try_wgmma(shape) : search.try_int8(shape);
    }
  }
  return search.best().value();
}

}  // namespace kamerton::cuda
