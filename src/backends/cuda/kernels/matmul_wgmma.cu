// Quantised matrices times a large batch, on Hopper's warpgroup tensor cores.
//
// The weights are the operand that comes from registers, so they stay packed all the way into
// shared memory and are never written out as halves. A block computes 128 rows by up to 256 tokens:
// two producer warps keep rings of tiles and of operand slices full with bulk copies, and two
// consumer warpgroups each decode the next slice of their 64 rows while the last one multiplies.
// Blocks are persistent, so the rings stay full across the epilogue.

#include <algorithm>

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/operand.cuh"
#include "backends/cuda/kernels/tile.cuh"

namespace kamerton::cuda {
namespace {

constexpr int band_tiles = 8;  // One for each consumer warp.
constexpr int threads = 3 * warpgroup_size;
constexpr int panel_tokens = 64;
constexpr int panel_bytes = panel_tokens * SwizzledLayout::token_bytes;
constexpr int tile_slices = tile_columns / SwizzledLayout::slice_columns;

struct Arguments {
  Operand operand;
  Product product;
  int bands;
  int token_blocks;
  int operand_stages;
  int weight_stages;
  int weight_stage_bytes;
};

struct Job {
  int band;
  int token_block;
};

/// Jobs that run at the same time cover a few token blocks by a few bands, which L2 can hold.
__device__ Job find_job(const Arguments& arguments, int index) {
  constexpr int sweep = 8;
  const int first = index / (sweep * arguments.bands) * sweep;
  const int width = min(sweep, arguments.token_blocks - first);
  const int rest = index - first * arguments.bands;
  return {rest / width, first + rest % width};
}

/// A lane's share of a slice of weights, as first operands.
struct Fragments {
  uint4 steps[SwizzledLayout::slice_columns / 16];
};

template <typename Block>
__device__ Fragments decode_slice(const Quad<Block> (&rows)[2], int slice) {
  Fragments fragments;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const uint2 upper = rows[0].weights(2 * slice + step / 2, step % 2, lane_index() % 4);
    const uint2 lower = rows[1].weights(2 * slice + step / 2, step % 2, lane_index() % 4);
    fragments.steps[step] = {upper.x, lower.x, upper.y, lower.y};
  }
  return fragments;
}

/// Starts on the next slice of the operand. Returns the barrier that gives its buffer back.
template <int Groups>
__device__ Barrier& start_slice(float (&sums)[Groups][4], const Fragments& fragments,
                                RingCursor& operand) {
  Barrier& emptied = operand.emptied();
  const std::uint64_t descriptor = describe_swizzled(operand.buffer());
  operand.await_filled();
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    start_product(sums, fragments.steps[step], descriptor + step * 32 / 16);
  }
  commit_products();
  operand.advance();
  return emptied;
}

/// A turn of the loop takes a quad: two slices. No product is in flight across its end, since the
/// compiler would then reserve registers for every format at once.
template <typename Block, int Groups>
__device__ __forceinline__ void accumulate(float (&sums)[Groups][4], const Band<band_tiles>& band, int column_tiles,
                           RingCursor& weights, RingCursor& operand) {
  Quad<Block> rows[2];
  const auto open_quad = [&](int quad) {
    if (quad == 0) {
      weights.await_filled();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = {weights.buffer() + band.slot(warp_index(), half) * Tile<Block>::bytes,
                    band.row(warp_index(), half), quad};
    }
    return decode_slice(rows, 0);
  };

  Fragments early = open_quad(0);
  for (int next = 1; next <= 2 * column_tiles; ++next) {
    Barrier& first = start_slice(sums, early, operand);
    Barrier& second = start_slice(sums, decode_slice(rows, 1), operand);
    if (next % 2 == 0) {
      release(weights.emptied());
      weights.advance();
    }
    await_products<1>();
    release(first);
    if (next < 2 * column_tiles) {
      early = open_quad(next % 2);
    }
    await_products<0>();
    release(second);
  }
  pin(sums);
}

template <int Panels>
__device__ __forceinline__ void consume(const Arguments& arguments, const Job& job, RingCursor& weights,
                        RingCursor& operand) {
  const Band<band_tiles> band(arguments.product, job.band);
  float sums[Panels * 8][4] = {};
  pin(sums);
  with_format(quant::QuantizedFormats{}, band.format(), [&]<typename Block>(Block) {
    accumulate<Block>(sums, band, arguments.product.parts[0].matrix.column_tiles(), weights,
                      operand);
  });
  const int tokens = arguments.operand.tokens;
#pragma unroll
  for (int panel = 0; panel < Panels; ++panel) {
    const int first_token = (job.token_block * Panels + panel) * panel_tokens;
    float scaled[8][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int token = first_token + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      const float scale = arguments.operand.token_scales[min(token, tokens - 1)];
      scaled[i / 2][i % 2] = sums[panel * 8 + i / 2][i % 2] * scale;
      scaled[i / 2][2 + i % 2] = sums[panel * 8 + i / 2][2 + i % 2] * scale;
    }
    band.store(warp_index(), scaled, first_token, tokens);
  }
}

/// One lane of a warp copies each slot.
__device__ void produce_weights(const Arguments& arguments, const Job& job, RingCursor& ring) {
  const Band<band_tiles> band(arguments.product, job.band);
  const int bytes = band.tile_bytes();
  const std::byte* source = band.source(lane_index() % band_tiles);
  for (int tile = 0; tile < arguments.product.parts[0].matrix.column_tiles(); ++tile) {
    ring.await_emptied();
    if (lane_index() == 0) {
      ring.filled().arrive_expecting(band_tiles * bytes);
    }
    __syncwarp();
    if (lane_index() < band_tiles) {
      ring.filled().copy(ring.buffer() + lane_index() * bytes, source + tile * bytes, bytes);
    }
    ring.advance();
  }
}

template <int Panels>
__device__ void produce_operand(const Arguments& arguments, const Job& job, RingCursor& ring) {
  const int slices = arguments.product.parts[0].matrix.column_tiles() * tile_slices;
  const int first_token = job.token_block * Panels * panel_tokens;
  const int tokens = min(Panels * panel_tokens, arguments.operand.tokens - first_token);
  const int bytes = tokens * SwizzledLayout::token_bytes;
  for (int slice = 0; slice < slices; ++slice) {
    ring.fill(SwizzledLayout::token(arguments.operand, slice, first_token), bytes);
  }
}

template <int Panels>
__global__ void __launch_bounds__(threads, 1)
    multiply_wgmma_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  std::byte* weight_buffers = shared + arguments.operand_stages * Panels * panel_bytes;
  auto* barriers =
      &at<RingBarriers>(weight_buffers, arguments.weight_stages * arguments.weight_stage_bytes);
  RingCursor operand(barriers[0], shared, arguments.operand_stages, Panels * panel_bytes);
  RingCursor weights(barriers[1], weight_buffers, arguments.weight_stages,
                     arguments.weight_stage_bytes);
  initialize_rings(barriers, 2, band_tiles);
  start_next_kernel();

  const int jobs = arguments.bands * arguments.token_blocks;
  if (warp_index() >= band_tiles) {
    give_up_registers<40>();
    for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
      if (warp_index() == band_tiles) {
        produce_weights(arguments, find_job(arguments, job), weights);
      } else if (threadIdx.x == (band_tiles + 1) * warp_size) {
        await_inputs();
        produce_operand<Panels>(arguments, find_job(arguments, job), operand);
      }
    }
  } else {
    take_registers<232>();
    await_inputs();
    for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
      consume<Panels>(arguments, find_job(arguments, job), weights, operand);
    }
  }
}

}  // namespace

std::span<const BlockShape> wgmma_shapes() {
  constexpr int rows = band_tiles * tile_rows;
  static constexpr BlockShape shapes[] = {{rows, 64}, {rows, 128}, {rows, 192}, {rows, 256}};
  return shapes;
}

void multiply_wgmma(Stream& stream, const Hardware& hardware, BlockShape shape,
                    const Operand& operand, const Product& product) {
  const int panels = shape.tokens / panel_tokens;
  const int room = hardware.block_shared_bytes - 2 * static_cast<int>(sizeof(RingBarriers));
  const int operand_stage_bytes = panels * panel_bytes;
  Arguments arguments{operand, product, product.bands(band_tiles),
                      divide_up(operand.tokens, shape.tokens)};
  arguments.weight_stage_bytes = band_tiles * product.largest_tile_bytes();
  // Fewer tokens use up a tile sooner, so more tiles must be on the way.
  arguments.weight_stages = panels == 1 ? 4 : panels == 2 ? 3 : 2;
  const int weight_bytes = arguments.weight_stages * arguments.weight_stage_bytes;
  arguments.operand_stages =
      std::min((room - weight_bytes) / operand_stage_bytes, int{RingBarriers::max_stages});

  constexpr void (*kernels[])(Arguments) = {multiply_wgmma_kernel<1>, multiply_wgmma_kernel<2>,
                                            multiply_wgmma_kernel<3>, multiply_wgmma_kernel<4>};
  const int blocks = std::min(arguments.bands * arguments.token_blocks, hardware.multiprocessors);
  const int shared_bytes = arguments.operand_stages * operand_stage_bytes + weight_bytes +
                           2 * static_cast<int>(sizeof(RingBarriers));
  stream.launch(kernels[panels - 1], {dim3(blocks), threads, shared_bytes}, arguments);
}

}  // namespace kamerton::cuda
