#pragma once

#include "backends/cuda/kernels/mixers.cuh"

/// How the kernels of the chunked delta rule hand a chunk to each other.
namespace kamerton::cuda {

inline constexpr int delta_width = DeltaLayer::usual_width;
inline constexpr int chunk_tokens = DeltaLayer::chunk_tokens;
/// One block scans this many columns of a head's matrix.
inline constexpr int scan_columns = 64;

/// A row of halves for each token of a chunk, as shared memory wants them: a row's 16-byte pieces
/// are permuted by XOR with the row. Fragments are blocks of 16 x 16.
template <int Columns>
struct alignas(16) ChunkTile {
  std::byte bytes[chunk_tokens * Columns * 2];

  __device__ static int offset(int row, int column) {
    return (row * Columns + (column ^ row % 8 * 8)) * 2;
  }

  template <typename Value>
  __device__ void set(int row, int column, Value value) {
    at<Value>(bytes, offset(row, column)) = value;
  }

  /// This lane's address for loading a block's quarters down and then across.
  __device__ const std::byte* down(int row_block, int column_block) const {
    return bytes +
           offset(row_block * 16 + lane_index() % 16, column_block * 16 + lane_index() / 16 * 8);
  }

  /// The same, across and then down.
  __device__ const std::byte* across(int row_block, int column_block) const {
    return bytes + offset(row_block * 16 + lane_index() / 16 * 8 + lane_index() % 8,
                          column_block * 16 + lane_index() / 8 % 2 * 8);
  }
};

/// One key head's queries and keys, each of unit length.
struct ChunkKeys {
  ChunkTile<delta_width> queries;
  ChunkTile<delta_width> keys;
};

using ChunkValues = ChunkTile<scan_columns>;

/// All that one value head's chunk needs and that does not depend on the state.
struct ChunkWeights {
  ChunkTile<chunk_tokens> solution;  ///< T
  ChunkTile<chunk_tokens> overlaps;  ///< P
  float kept[chunk_tokens];     ///< How much of the chunk's first matrix is left at each token.
  float lasting[chunk_tokens];  ///< How much of each token's update is left at the chunk's end.
};

/// A grid's z counts sequences.
struct ChunkArguments {
  DeltaLayer layer;
  const PackedSegment* segments;
  std::byte* scratch;
  int stages;  ///< How many chunks the scan keeps in shared memory.
};

/// One chunk's part of the scratch. Tokens past the end of the sequence change nothing.
class Chunk {
 public:
  static constexpr int value_tiles = delta_width / scan_columns;

  static constexpr std::size_t bytes(const DeltaLayer& layer) {
    return layer.key_heads * sizeof(ChunkKeys) +
           layer.value_heads * (value_tiles * sizeof(ChunkValues) + sizeof(ChunkWeights));
  }

  /// Each sequence adds one to the numbering, for its last, partial chunk.
  __device__ Chunk(const ChunkArguments& arguments, const PackedSegment& segment, int index)
      : layer_(arguments.layer),
        start_(arguments.scratch +
               (segment.first_row / chunk_tokens + blockIdx.z + index) * bytes(layer_)) {}

  __device__ ChunkKeys* keys() const { return reinterpret_cast<ChunkKeys*>(start_); }
  __device__ ChunkWeights* weights() const {
    return reinterpret_cast<ChunkWeights*>(keys() + layer_.key_heads);
  }
  __device__ ChunkValues* values() const {
    return reinterpret_cast<ChunkValues*>(weights() + layer_.value_heads);
  }

 private:
  const DeltaLayer& layer_;
  std::byte* start_;
};

/// A block of `Threads` threads starts to copy a whole object.
template <int Threads, typename Object>
__device__ void request_copy(Object& shared, const Object& global) {
  copy_together<sizeof(Object), Threads>(reinterpret_cast<std::byte*>(&shared),
                                         reinterpret_cast<const std::byte*>(&global), threadIdx.x);
}

/// A warp's 16 x 16 sums. A lane's element i lies at `row(i)` and `column(i)`.
struct Square {
  float halves[2][4] = {};

  __device__ static int row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
  __device__ static int column(int i) { return lane_index() % 4 * 2 + i / 4 * 8 + i % 2; }

  __device__ float& operator[](int i) { return halves[i / 4][i % 4]; }

  __device__ void add_product(const uint4& left, const uint4& right) {
    multiply_halves(halves[0], left, right.x, right.y);
    multiply_halves(halves[1], left, right.z, right.w);
  }

  /// Multiplies each column by its factor.
  __device__ void scale_columns(const float* factors) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(factors + column(i));
      (*this)[i] *= pair.x;
      (*this)[i + 1] *= pair.y;
    }
  }

  /// The sums as the left operand of another product.
  __device__ uint4 operand() const {
    return {pack_halves(halves[0][0], halves[0][1]), pack_halves(halves[0][2], halves[0][3]),
            pack_halves(halves[1][0], halves[1][1]), pack_halves(halves[1][2], halves[1][3])};
  }
};

}  // namespace kamerton::cuda
