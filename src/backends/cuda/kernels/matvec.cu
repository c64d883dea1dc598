// Quantised matrices times one token: the kernel that decode spends its time in.
//
// It is bound by memory bandwidth, and a step is a chain of some hundred such kernels, each a few
// microseconds long. So what matters is that memory never idles between them:
//
//  - A block takes at most half a multiprocessor, so the next kernel's block starts beside it and
//    has its first weights on the way before its input exists.
//  - A block owns whole rows, and each warp streams one contiguous run of their tiles through its
//    own ring in shared memory, with no barrier until the end.
//  - Every block normalises and quantises the input for itself, and the epilogue is fused, so a
//    Linear is one launch. The RMS factor is applied last, off the critical path.
//
// Lane r + 16q multiplies quad q of row r with dp4a.

#include <algorithm>

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/operand.cuh"
#include "backends/cuda/kernels/tile.cuh"

namespace kamerton::cuda {
namespace {

constexpr int max_warps = 16;

struct Arguments {
  Input input;
  Product product;
  /// For each part, how many row tiles a block takes and how many blocks there are.
  std::array<int, LinearOp::max_projections> band_tiles;
  std::array<int, LinearOp::max_projections> blocks;
  int ring_bytes;      ///< Per warp.
  int prefetch_bytes;  ///< Per warp.
  // Shared memory holds the quantised input, then these.
  int scales_offset;
  int partials_offset;
  int rings_offset;
};

/// The input as the block sees it.
struct SharedInput {
  std::byte* bytes;
  float2* scales;  ///< The scale and the sum of each block of 32.
  float* squares;  ///< Each warp's sum of squares.
};

/// Each thread requests `Batch` pieces before it converts any.
template <int Batch, bool Normalized>
__device__ void quantize_input(const Input& input, const SharedInput& shared) {
  const int pieces = round_up(input.width, tile_columns) / 8;
  float squares = 0;
  int first = threadIdx.x;
  do {
    Piece weights[Batch];
    Piece batch[Batch];
    if constexpr (Normalized) {
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        weights[i] =
            Piece::load_aligned(input.norm_weight, (first + i * blockDim.x) * 8, input.width);
      }
    }
    await_inputs();
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      batch[i] = Piece::load_aligned(input.rows, (first + i * blockDim.x) * 8, input.width);
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const int index = first + i * blockDim.x;
      if (index < pieces) {
        if constexpr (Normalized) {
          squares += batch[i].sum_of_squares();
          batch[i].multiply(weights[i]);
        }
        const QuantizedPiece quantized = quantize(batch[i]);
        at<uint2>(shared.bytes, index * 8) = quantized.bytes;
        if (index % 4 == 0) {
          shared.scales[index / 4] = {quantized.scale, quantized.sum};
        }
      }
    }
    first += Batch * blockDim.x;
  } while (first < pieces);
  if constexpr (Normalized) {
    squares = lanes_sum(squares);
    if (lane_index() == 0) {
      shared.squares[warp_index()] = squares;
    }
  }
}

template <typename Block>
__device__ float dot_tile(const std::byte* tile, const SharedInput& input, int column_tile) {
  using Layout = Tile<Block>;
  const int quad_index = lane_index() / tile_rows;
  const Quad<Block> quad(tile, lane_index() % tile_rows, quad_index);
  const int first_block = column_tile * tile_blocks + quad_index * quad_blocks;
  float scaled = 0;
  float offsets = 0;
#pragma unroll
  for (int block = 0; block < quad_blocks; ++block) {
    int sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 weights = quad.values(block, half);
      const uint4 x = at<uint4>(input.bytes, (first_block + block) * 32 + half * 16);
      sums[half] = half == 1 && Layout::groups_per_block == 1 ? sums[0] : 0;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        sums[half] =
            dot_bytes<Layout::is_signed>(word_of(weights, word), word_of(x, word), sums[half]);
      }
    }
    float sum = quad.step(quad.group_of(block, 1)) * static_cast<float>(sums[1]);
    if constexpr (Layout::groups_per_block == 2) {
      sum += quad.step(quad.group_of(block, 0)) * static_cast<float>(sums[0]);
    }
    const float2 scale_and_sum = input.scales[first_block + block];
    scaled += sum * scale_and_sum.x;
    if constexpr (Block::has_offset) {
      offsets += quad.offset(block) * scale_and_sum.y;
    }
  }
  return scaled * Layout::unit + offsets;
}

/// The tiles that one warp multiplies: consecutive in memory, and possibly from several rows.
struct Run {
  const std::byte* tiles;
  int count;
  int first_column_tile;
  int column_tiles;
  /// Sixteen sums for each row of tiles that the run touches.
  float* partials;
};

template <typename Block, bool Staged>
__device__ void multiply_run(const Run& run, const SharedInput& input, std::byte* ring,
                             int stages) {
  constexpr int tile_bytes = Tile<Block>::bytes;
  const std::byte* next = run.tiles + (Staged ? stages * tile_bytes : 0);
  float* partials = run.partials;
  int column_tile = run.first_column_tile;
  int stage = 0;
  float sum = 0;
  for (int remaining = run.count; remaining > 0; --remaining, next += tile_bytes) {
    if constexpr (Staged) {
      std::byte* slot = ring + stage * tile_bytes;
      stage = stage + 1 == stages ? 0 : stage + 1;
      await_copies(stages - 1);
      __syncwarp();
      sum += dot_tile<Block>(slot, input, column_tile);
      __syncwarp();
      if (remaining > stages) {
        copy_together<tile_bytes, warp_size>(slot, next, lane_index());
      }
      commit_copies();
    } else {
      if (remaining > 1) {
        prefetch_to_l2(next + tile_bytes, tile_bytes);
      }
      sum += dot_tile<Block>(next, input, column_tile);
    }
    if (++column_tile == run.column_tiles || remaining == 1) {
      sum += __shfl_xor_sync(all_lanes, sum, tile_rows);
      if (lane_index() < tile_rows) {
        partials[lane_index()] = sum;
      }
      partials += tile_rows;
      column_tile = 0;
      sum = 0;
    }
  }
}

template <bool Staged>
__global__ void __launch_bounds__(max_warps* warp_size, 2)
    multiply_vector_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  const Product& product = arguments.product;
  start_next_kernel();

  int part_index = 0;
  int band = blockIdx.x;
  while (band >= arguments.blocks[part_index]) {
    band -= arguments.blocks[part_index++];
  }
  const Part& part = product.parts[part_index];
  const int first_tile = band * arguments.band_tiles[part_index];
  const int row_tiles = min(arguments.band_tiles[part_index], part.matrix.row_tiles() - first_tile);
  const int column_tiles = part.matrix.column_tiles();
  const int tile_bytes = part.matrix.tile_bytes;

  // A team of warps shares the band of one matrix; a gate has two teams. Rows of tiles and warps
  // both ascend along the band, so the sum of their indices gives each overlap its own partials.
  const int warps = blockDim.x / warp_size;
  const int team_warps = product.gated() ? warps / 2 : warps;
  const int team = warp_index() >= team_warps ? 1 : 0;
  const int member = warp_index() - team * team_warps;
  const int run_tiles = divide_up(row_tiles * column_tiles, team_warps);
  const int start = member * run_tiles;
  const int team_partials = (row_tiles + team_warps) * tile_rows;
  float* squares = &at<float>(shared, arguments.partials_offset);
  float* partials = squares + max_warps;
  const Run run{
      product.parts[part_index + team].matrix.tile(first_tile, start),
      min(run_tiles, row_tiles * column_tiles - start),
      start % column_tiles,
      column_tiles,
      partials + team * team_partials + (start / column_tiles + member) * tile_rows,
  };

  std::byte* ring = shared + arguments.rings_offset + warp_index() * arguments.ring_bytes;
  const int stages = Staged ? min(arguments.ring_bytes / tile_bytes, max_copy_stages) : 0;
  for (int stage = 0; stage < stages; ++stage) {
    const int end = stage < run.count ? (stage + 1) * tile_bytes : 0;
    for (int offset = stage * tile_bytes + lane_index() * 16; offset < end; offset += 512) {
      copy_16_bytes(ring + offset, run.tiles + offset);
    }
    commit_copies();
  }
  prefetch_to_l2(run.tiles + stages * tile_bytes,
                 min(arguments.prefetch_bytes, (run.count - stages) * tile_bytes));

  // What the epilogue adds to an output row, which each thread fetches early for its first row.
  const int first_row = first_tile * tile_rows;
  const int rows = min(row_tiles * tile_rows, part.matrix.rows - first_row);
  float* output = product.output + part.first_output + first_row;
  const auto biases = [&](int row) -> float2 {
    return {bias_of(part, first_row + row),
            product.gated() ? bias_of(product.parts[1], first_row + row) : 0};
  };
  const auto earlier = [&](int row) { return product.epilogue == Epilogue::add ? output[row] : 0; };
  float2 bias = threadIdx.x < rows ? biases(threadIdx.x) : float2{};

  const SharedInput input{shared, &at<float2>(shared, arguments.scales_offset), squares};
  if (arguments.input.norm_weight != nullptr) {
    quantize_input<2, true>(arguments.input, input);
  } else {
    quantize_input<4, false>(arguments.input, input);
  }
  float addend = threadIdx.x < rows ? earlier(threadIdx.x) : 0;
  __syncthreads();

  with_format(quant::QuantizedFormats{}, part.matrix.format, [&]<typename Block>(Block) {
    multiply_run<Block, Staged>(run, input, ring, stages);
  });
  float factor = 1;
  if (arguments.input.norm_weight != nullptr) {
    factor =
        rms_factor(arguments.input, lanes_sum(lane_index() < warps ? squares[lane_index()] : 0));
  }
  __syncthreads();

  for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    if (row >= blockDim.x) {
      bias = biases(row);
      addend = earlier(row);
    }
    const int row_tile = row / tile_rows;
    const int last = ((row_tile + 1) * column_tiles - 1) / run_tiles;
    float2 sums = {};
    for (int warp = row_tile * column_tiles / run_tiles; warp <= last; ++warp) {
      sums.x += partials[row + warp * tile_rows];
      sums.y += product.gated() ? partials[team_partials + row + warp * tile_rows] : 0;
    }
    const float value = sums.x * factor + bias.x;
    output[row] = product.gated() ? apply(product.nonlinearity, value) * (sums.y * factor + bias.y)
                                  : value + addend;
  }
}

/// Shares the rows among at most `limit` blocks, each reading about as many bytes. Returns how
/// many blocks that takes.
int share_rows(Arguments& arguments, int limit) {
  const Product& product = arguments.product;
  const int parts = product.gated() ? 1 : product.part_count;
  long total = 0;
  for (int part = 0; part < parts; ++part) {
    total += long{product.parts[part].matrix.row_tiles()} * product.parts[part].matrix.tile_bytes;
  }
  for (long share = total / limit;; share += 256) {
    int blocks = 0;
    for (int part = 0; part < parts; ++part) {
      const Matrix& matrix = product.parts[part].matrix;
      arguments.band_tiles[part] = std::max(1, static_cast<int>(share / matrix.tile_bytes));
      arguments.blocks[part] = divide_up(matrix.row_tiles(), arguments.band_tiles[part]);
      blocks += arguments.blocks[part];
    }
    if (blocks <= std::max(limit, parts)) {
      return blocks;
    }
  }
}

}  // namespace

void multiply_vector(Stream& stream, const Hardware& hardware, const MatvecTuning& tuning,
                     const Input& input, const Product& product) {
  Arguments arguments{input, product};
  const int blocks = share_rows(arguments, hardware.multiprocessors * (tuning.staged ? 1 : 2));
  const int band_tiles =
      *std::max_element(arguments.band_tiles.begin(), arguments.band_tiles.end());
  const int teams = product.gated() ? 2 : 1;

  const int columns = round_up(input.width, tile_columns);
  const int partials = max_warps + (teams * band_tiles + tuning.warps) * tile_rows;
  arguments.scales_offset = columns;
  arguments.partials_offset = columns + columns / 32 * sizeof(float2);
  arguments.rings_offset = round_up<int>(arguments.partials_offset + partials * sizeof(float), 128);

  if (tuning.staged) {
    const int budget =
        tuning.share_multiprocessor ? hardware.half_shared_bytes() : hardware.block_shared_bytes;
    const int tile_bytes = product.largest_tile_bytes();
    const int run_tiles = divide_up(teams * band_tiles * (columns / tile_columns), tuning.warps);
    const int room = (budget - arguments.rings_offset) / tuning.warps / 32 * 32;
    arguments.ring_bytes = room < tile_bytes ? 0 : std::min(room, run_tiles * tile_bytes);
  }
  arguments.prefetch_bytes = tuning.prefetch_bytes / tuning.warps / 16 * 16;
  stream.launch(
      arguments.ring_bytes > 0 ? multiply_vector_kernel<true> : multiply_vector_kernel<false>,
      {dim3(blocks), tuning.warps * warp_size,
       arguments.rings_offset + tuning.warps * arguments.ring_bytes},
      arguments);
}

}  // namespace kamerton::cuda
