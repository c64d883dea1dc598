#pragma once

#include "backends/cuda/settings.h"

namespace kamerton::cuda {

/// A kernel for several tokens, named by the operand it takes, and the shape of its blocks.
struct Tiling {
  OperandLayout layout = OperandLayout::int8;
  BlockShape shape;
};

/// The tiling with the least estimated time among those that the settings allow.
Tiling choose_tiling(const Settings& settings, const Product& product, int tokens);

}  // namespace kamerton::cuda
