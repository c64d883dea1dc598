#pragma once

/// The sizes that kernels and the plans for their launches agree on. This needs no CUDA.
namespace kamerton::cuda {

inline constexpr int tile_rows = 16;
inline constexpr int tile_columns = 256;

/// The deepest ring of copies into shared memory.
inline constexpr int max_copy_stages = 6;

/// The shared memory that a block can have on every card: Turing's.
inline constexpr int least_block_shared_bytes = 64 << 10;

}  // namespace kamerton::cuda
