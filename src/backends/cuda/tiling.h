#pragma once

#include "backends/cuda/settings.h"

namespace kamerton::cuda {

/// A kernel for several tokens, named by the operand it takes, and the shape of its blocks.
struct Tiling {
  OperandLayout layout = OperandLayout::int8;
  BlockShape shape;
  int splits = 1;  ///< Of the columns, among blocks.
};

/// Room for the partial sums of a split product. More would not pay for being written and read.
constexpr std::size_t split_floats(const Hardware& hardware) {
  return std::size_t{32768} * hardware.multiprocessors;
}

/// The tiling with the least estimated time among those that the settings allow.
Tiling choose_tiling(const Settings& settings, const Product& product, int tokens);

/// The same for `pairs` rows shared among experts, and both their products. It has no splits.
Tiling choose_expert_tiling(const Settings& settings, const Product& up, const Product& down,
                            int pairs, int experts);

void multiply_tiled(Stream& stream, const Hardware& hardware, const Tiling& tiling,
                    const Operand& operand, const Product& product);

}  // namespace kamerton::cuda
