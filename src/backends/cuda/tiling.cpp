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
constexpr KernelCosts large_int8_costs{.rate = 720, .operand_rows = 8, .weight_tokens = 16};
constexpr KernelCosts wgmma_costs{.rate = 2048, .operand_rows = 0, .weight_tokens = 56};
/// With 128 rows, too few warps are left to hide the unpacking behind so few tokens.
constexpr int narrow_tokens = 64;
constexpr double narrow_penalty = 1.4;

constexpr int max_splits = 16;
/// Summing splits takes another kernel, and a round trip through L2.
constexpr double finish_cycles = 4000;
constexpr double partial_floats_per_cycle = 300;

/// A product applied to `groups` separate runs of `tokens` tokens.
struct Problem {
  const Product& product;
  int tile_bytes;
  bool coded;
  int tokens;
  int groups;
  int most_splits;
};

double estimate_cycles(const Hardware& hardware, const Problem& problem, const Tiling& tiling) {
  const auto& [product, tile_bytes, coded, tokens, groups, most_splits] = problem;
  const auto& [layout, shape, splits] = tiling;
  const KernelCosts& costs = layout != OperandLayout::int8   ? wgmma_costs
                             : shape.rows == large_int8_rows ? large_int8_costs
                                                             : int8_costs;
  const int blocks =
      product.bands(shape.rows / tile_rows) * divide_up(tokens, shape.tokens) * groups * splits;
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

/// The quickest tiling with one of the shapes, unless none suits the formats and the shared memory.
std::optional<Tiling> search(const Hardware& hardware, const Problem& problem, OperandLayout layout,
                             std::span<const BlockShape> shapes) {
  const bool int8 = layout == OperandLayout::int8;
  std::optional<Tiling> best;
  double least_cycles = 0;
  for (const BlockShape shape : shapes) {
    if (int8 ? !int8_suits(hardware, shape, problem.tile_bytes, problem.coded)
             : std::ranges::count(wgmma_shapes(problem.coded), shape) == 0) {
      continue;
    }
    for (int splits = 1; splits <= (int8 ? 1 : problem.most_splits); ++splits) {
      const double cycles = estimate_cycles(hardware, problem, {layout, shape, splits});
      if (!best || cycles < least_cycles) {
        least_cycles = cycles;
        best = {layout, shape, splits};
      }
    }
  }
  return best;
}

Tiling choose(const Settings& settings, const Problem& problem) {
  const auto among = [&](OperandLayout layout, std::span<const BlockShape> shapes) {
    return search(settings.hardware, problem, layout, shapes);
  };
  const bool wgmma = settings.prefill == PrefillKernel::wgmma &&
                     problem.tokens * problem.groups >= settings.prefill_from;
  std::optional<Tiling> tiling;
  if (wgmma && settings.wgmma_shape) {
    tiling = among(OperandLayout::swizzled, {&*settings.wgmma_shape, 1});
  } else if (settings.int8_shape) {
    tiling = among(OperandLayout::int8, {&*settings.int8_shape, 1});
  }
  if (!tiling) {
    tiling = wgmma ? among(OperandLayout::swizzled, wgmma_shapes())
                   : among(OperandLayout::int8, int8_shapes());
  }
  return tiling.value();
}

}  // namespace

Tiling choose_tiling(const Settings& settings, const Product& product, int tokens) {
  const auto room = static_cast<int>(split_floats(settings.hardware) / tokens / product.rows());
  const int most_splits =
      std::clamp(std::min(room, product.parts[0].matrix.column_tiles()), 1, max_splits);
  return choose(settings,
                {product, product.largest_tile_bytes(), product.coded(), tokens, 1, most_splits});
}

Tiling choose_expert_tiling(const Settings& settings, const Product& up, const Product& down,
                            int pairs, int experts) {
  const int tile_bytes = std::max(up.largest_tile_bytes(), down.largest_tile_bytes());
  const bool coded = up.coded() || up.parts[1].matrix.coded || down.coded();
  // Experts differ in popularity, so a block should have room for more than the mean.
  const int groups = std::min(pairs, experts);
  return choose(settings, {up, tile_bytes, coded, divide_up(pairs + pairs / 4, groups), groups, 1});
}

void multiply_tiled(Stream& stream, const Hardware& hardware, const Tiling& tiling,
                    const Operand& operand, const Product& product) {
  if (tiling.layout == OperandLayout::int8) {
    multiply_int8(stream, hardware, tiling.shape, operand, product);
  } else {
    multiply_wgmma(stream, hardware, tiling.shape, tiling.splits, operand, product);
  }
}

}  // namespace kamerton::cuda
