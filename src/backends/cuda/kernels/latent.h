#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/kernels/batch.h"
#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/kernels/slots.h"
#include "program/ops.h"

/// The kernels behind LatentAttention. They hand on *rows* of `latent_width` halves, one for each
/// head of each token: first its query as the cache's entries want it, and then in the same place
/// its weighted mean of the latents.
namespace kamerton::cuda {

inline constexpr int latent_row_bytes = latent_width * 2;

/// A matrix for each head, as halves in the order that tensor cores take a second operand:
/// [head][8 rows][32 columns][lane][4 words]. Zeros pad it to whole slabs and slices.
struct HeadMatrices {
  static constexpr int slab_rows = 256;
  static constexpr int slice_columns = 64;

  const std::byte* data = nullptr;
  int rows = 0;
  int columns = 0;

  [[nodiscard]] constexpr int groups() const { return round_up(rows, slab_rows) / 8; }
  [[nodiscard]] constexpr int steps() const { return round_up(columns, slice_columns) / 32; }
  /// In halves.
  [[nodiscard]] constexpr std::size_t place(std::size_t head, int row, int column) const {
    const std::size_t step = (head * groups() + row / 8) * steps() + column / 32;
    const int lane = row % 8 * 4 + column % 8 / 2;
    return step * 256 + lane * 8 + column % 32 / 8 * 2 + column % 2;
  }
};

struct LatentLayer {
  const float* queries = nullptr;
  const float* latents = nullptr;
  float* output = nullptr;
  int heads = 0;  ///< 0 if it only stores.
  int rank = 0;
  int rope_width = 0;
  const float* norm_weight = nullptr;
  float epsilon = 0;
  const std::uint32_t* turns = nullptr;  ///< For each pair: see `to_turns`.
  RopePairing pairing = RopePairing::adjacent;
  float magnitude = 1;
  float scale = 1;  ///< For a base-2 softmax.
  QueryGrowth growth;
  HeadMatrices key_up;
  HeadMatrices value_up;
  Cache cache;
};

/// Stores the batch's entries in the cache, and turns its queries into rows.
void absorb_queries(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                    std::byte* rows, const ChainLink& link);
/// Turns the means into the op's output.
void expand_values(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                   std::byte* rows, const ChainLink& link);

/// How the keys of a sequence with one row are shared among blocks.
struct LatentSplit {
  static constexpr int block_heads = 16;
  static constexpr int most = 64;
  /// A block's mean for one head as halves, and then the base-2 logarithm of its weight.
  static constexpr int partial_bytes = latent_values * 2 + 16;

  /// The most blocks for a head, so that `sequences` take about `blocks` in all.
  static constexpr int count(int blocks, int heads, int sequences) {
    return std::clamp(blocks / divide_up(heads, block_heads) / sequences, 1, int{most});
  }
};

/// `partials` has room for each head of each block.
void attend_latent_rows(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                        int blocks, std::byte* rows, std::byte* partials, const ChainLink& link);
void attend_latent_prompts(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                           std::byte* rows);
/// For a cache of halves.
void attend_latent_prompts_wgmma(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                                 std::byte* rows);

}  // namespace kamerton::cuda
