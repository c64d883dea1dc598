#pragma once

#include <span>

namespace kamerton::quant {

/// Chooses the scales and values of a 256-weight block for the least squared error. The weights are
/// finite; if they are too large for the format, a scale comes back infinite.
template <typename Block>
typename Block::Unpacked search_block(std::span<const float, Block::block_weights> weights);

}  // namespace kamerton::quant
