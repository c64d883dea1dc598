#pragma once

#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/kernels/softmax.cuh"

/// What the kernels that attend over latents share.
namespace kamerton::cuda {

struct LatentArguments {
  Cache cache;
  int heads;
  const PackedSegment* segments;  ///< One for each row of the grid.
  const std::int32_t* words;
  std::byte* rows;
  int tiles;       ///< For each segment.
  int splits = 1;  ///< The most blocks that share a tile's keys.
  std::byte* partials = nullptr;
};

/// A block's rows: consecutive (token, head) pairs of one segment. The last rows have the most
/// keys, so their blocks go first.
template <int Rows>
struct LatentTile {
  static LatentArguments arguments(const LatentLayer& layer, const DeviceBatch& batch,
                                   const SegmentList& list, std::byte* rows) {
    return {layer.cache, layer.heads, list.segments,
            batch.words, rows,        divide_up(list.most_rows * layer.heads, Rows)};
  }

  __device__ explicit LatentTile(const LatentArguments& arguments)
      : heads(arguments.heads), first((arguments.tiles - 1 - blockIdx.x % arguments.tiles) * Rows) {
    const PackedSegment& segment = arguments.segments[blockIdx.y];
    position = segment.position;
    pages = arguments.words + segment.pages;
    rows = min(Rows, segment.rows * heads - first);
    data = arguments.rows + (std::size_t{1} * segment.first_row * heads + first) * latent_row_bytes;
  }

  /// The keys that a row sees. Rows past the end repeat the last.
  __device__ static int first_key(int /*row*/) { return 0; }
  __device__ int last_key(int row) const { return position + (first + min(row, rows - 1)) / heads; }
  __device__ std::byte* row(int index) const {
    return data + min(index, rows - 1) * latent_row_bytes;
  }

  /// This lane's share of 16 columns of 16 queries, as a first operand.
  __device__ uint4 queries(int first_row, int step) const {
    const int own = first_row + lane_index() / 4;
    const int offset = step * 32 + lane_index() % 4 * 4;
    return {at<uint32_t>(row(own), offset), at<uint32_t>(row(own + 8), offset),
            at<uint32_t>(row(own), offset + 16), at<uint32_t>(row(own + 8), offset + 16)};
  }

  int heads;
  int first;
  int position;
  const PageId* pages;
  int rows;  ///< Not positive if the segment is too short to need this block.
  std::byte* data;
};

}  // namespace kamerton::cuda
