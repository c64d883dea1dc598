#pragma once

#include "formats/quant/weight_format.h"

/// The sizes that kernels and the plans for their launches agree on. This needs no CUDA.
namespace kamerton::cuda {

inline constexpr int tile_rows = 16;
inline constexpr int tile_columns = 256;

/// A tile of a scaled format ends with its matrix's scale, in a sector of its own.
inline constexpr int tile_scale_bytes = 32;

inline int tile_bytes_of(WeightFormat format) {
  const FormatInfo& info = format_info(format);
  return tile_rows * static_cast<int>(packed_bytes(info.held_as, tile_columns)) +
         (info.scaled ? tile_scale_bytes : 0);
}

/// The deepest ring of copies into shared memory.
inline constexpr int max_copy_stages = 6;

/// The shared memory that a block can have on every card: Turing's.
inline constexpr int least_block_shared_bytes = 64 << 10;

}  // namespace kamerton::cuda
