// Quantised matrices times a batch, on int8 tensor cores: small batches everywhere, and prefill
// where matmul_int8_large.cu cannot take it.
//
// Tiles and the operand reach shared memory unchanged, through a ring of stages. The weights are
// the 16-row operand, so eight tokens already fill an instruction. With few tokens a block takes
// few rows, to occupy every multiprocessor, and its warps split the columns instead.

#include <algorithm>
#include <tuple>
#include <vector>

#include "backends/cuda/kernels/int8_product.cuh"

namespace kamerton::cuda {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warp_size;

/// A warp computes `Fragments` x 16 rows by `Groups` x 8 tokens. The warps that are left after
/// covering the block's outputs split its columns, a quad each.
template <int RowWarps, int TokenWarps, int Fragments, int Groups>
struct Config {
  static constexpr int row_warps = RowWarps;
  static constexpr int token_warps = TokenWarps;
  static constexpr int column_warps = warps / RowWarps / TokenWarps;
  static constexpr int fragments = Fragments;
  static constexpr int groups = Groups;

  static constexpr int band_tiles = RowWarps * Fragments;
  static constexpr int block_groups = TokenWarps * Groups;
  static constexpr int stage_column_tiles = divide_up(column_warps, 2);
  static constexpr BlockShape shape{band_tiles * tile_rows, block_groups * 8};

  /// A stage is [column tile][the operand's groups, then the band's tiles].
  static constexpr int operand_bytes = block_groups * Int8Layout::group_bytes;
  static constexpr int column_tile_bytes(int tile_bytes) {
    return operand_bytes + band_tiles * tile_bytes;
  }
  static constexpr int stage_bytes(int tile_bytes) {
    return stage_column_tiles * column_tile_bytes(tile_bytes);
  }
};

using Configs = std::tuple<Config<2, 1, 1, 1>, Config<2, 1, 1, 2>, Config<2, 1, 1, 4>,
                           Config<4, 1, 1, 4>, Config<4, 2, 2, 4>>;
/// For coded formats, and for dot products.
using FewConfigs = std::tuple<Config<2, 1, 1, 1>, Config<4, 2, 2, 4>>;

struct Arguments {
  Operand operand;
  Product product;
  int stages;
};

/// A warp's place in its block.
template <typename Shape>
struct WarpRole {
  int first_fragment = warp_index() % Shape::row_warps * Shape::fragments;
  int first_group = warp_index() / Shape::row_warps % Shape::token_warps * Shape::groups;
  int column_rank = warp_index() / (Shape::row_warps * Shape::token_warps);
};

template <typename Shape, typename Block, ByteUnit Unit>
__device__ void accumulate(float (&sums)[Shape::fragments][Shape::groups][4],
                           const Arguments& arguments, const Band<Shape::band_tiles>& band,
                           const TokenBlock& tokens, std::byte* ring) {
  constexpr int tile_bytes = Tile<Block>::bytes;
  constexpr int stage_tiles = Shape::stage_column_tiles;
  constexpr int pitch = Shape::column_tile_bytes(tile_bytes);
  const int column_tiles = arguments.product.parts[0].matrix.column_tiles();
  const int stages = arguments.stages;
  const WarpRole<Shape> role{};

  // A stage's tiles are shared out among the warps.
  constexpr int copy_threads = threads / (Shape::band_tiles * stage_tiles);
  const int copy_slot = threadIdx.x / copy_threads % Shape::band_tiles;
  const int copy_column = threadIdx.x / copy_threads / Shape::band_tiles;
  const std::byte* source = band.source(copy_slot, tokens.expert);
  const auto request_weights = [&](int step, int stage) {
    const int column_tile = step * stage_tiles + copy_column;
    if (column_tile < column_tiles) {
      std::byte* tiles = ring + (stage * stage_tiles + copy_column) * pitch + Shape::operand_bytes;
      copy_together<tile_bytes, copy_threads>(tiles + copy_slot * tile_bytes,
                                              source + column_tile * tile_bytes,
                                              threadIdx.x % copy_threads);
    }
  };
  const auto request_operand = [&](int step, int stage) {
#pragma unroll
    for (int column = 0; column < stage_tiles; ++column) {
      const int column_tile = step * stage_tiles + column;
      if (column_tile < column_tiles) {
        copy_together<Shape::operand_bytes, threads>(
            ring + (stage * stage_tiles + column) * pitch,
            Int8Layout::group(arguments.operand, column_tile, tokens.first / 8), threadIdx.x);
      }
    }
    commit_copies();
  };

  for (int stage = 0; stage < stages; ++stage) {
    request_weights(stage, stage);
  }
  await_inputs();
  for (int stage = 0; stage < stages; ++stage) {
    request_operand(stage, stage);
  }

  int stage = 0;
  for (int step = 0; step * stage_tiles < column_tiles; ++step) {
    await_copies(stages - 1);
    __syncthreads();
    const int quads = 2 * min(stage_tiles, column_tiles - step * stage_tiles);
#pragma unroll 1
    for (int quad = role.column_rank; quad < quads; quad += Shape::column_warps) {
      const std::byte* groups = ring + (stage * stage_tiles + quad / 2) * pitch;
      const std::byte* tiles = groups + Shape::operand_bytes;
      const std::byte* inputs =
          groups + role.first_group * Int8Layout::group_bytes + quad % 2 * Int8Layout::quad_bytes;
      QuadWeights<Block, Shape::fragments, Unit>(band, tiles, role.first_fragment, quad % 2)
          .template multiply<Int8Layout::group_bytes>(sums, inputs);
      if (quad % 2 == 0) {
        add_offsets<Block, Int8Layout::group_bytes>(sums, band, tiles, role.first_fragment, inputs);
      }
    }
    __syncthreads();
    request_weights(step + stages, stage);
    request_operand(step + stages, stage);
    stage = stage + 1 == stages ? 0 : stage + 1;
  }
}

template <typename Shape, typename Formats, ByteUnit Unit>
__device__ __forceinline__ void multiply_block(const Arguments& arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  start_next_kernel();
  // Neighbouring blocks share their weights.
  const int token_blocks = count_token_blocks(arguments.operand, Shape::block_groups * 8);
  if (blockIdx.x >= token_blocks * arguments.product.bands(Shape::band_tiles)) {
    return;
  }
  const Band<Shape::band_tiles> band(arguments.product, blockIdx.x / token_blocks);
  const TokenBlock tokens =
      find_token_block(arguments.operand, blockIdx.x % token_blocks, Shape::block_groups * 8);
  const WarpRole<Shape> role{};

  float sums[Shape::fragments][Shape::groups][4] = {};
  with_format(Formats{}, band.format(), [&]<typename Block>(Block) {
    accumulate<Shape, Block, Unit>(sums, arguments, band, tokens, shared);
  });

  if constexpr (Shape::column_warps > 1) {
    static_assert(Shape::fragments == 1);
    auto* exchange = reinterpret_cast<float4*>(shared) + threadIdx.x;
#pragma unroll
    for (int group = 0; group < Shape::groups; ++group) {
      const float(&own)[4] = sums[0][group];
      exchange[group * threads] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    if (role.column_rank != 0) {
      return;
    }
#pragma unroll
    for (int group = 0; group < Shape::groups; ++group) {
#pragma unroll
      for (int rank = 1; rank < Shape::column_warps; ++rank) {
        const float4 other = exchange[group * threads + rank * (threads / Shape::column_warps)];
        sums[0][group][0] += other.x;
        sums[0][group][1] += other.y;
        sums[0][group][2] += other.z;
        sums[0][group][3] += other.w;
      }
    }
  }
#pragma unroll
  for (int fragment = 0; fragment < Shape::fragments; ++fragment) {
    band.template store_scaled<Shape::groups>(role.first_fragment + fragment, sums[fragment],
                                              arguments.operand,
                                              tokens.first + role.first_group * 8, tokens.end);
  }
}

template <typename Shape, typename Formats>
__global__ void __launch_bounds__(threads, 2)
    multiply_int8_kernel(const __grid_constant__ Arguments arguments) {
  multiply_block<Shape, Formats, ByteUnit::tensor_cores>(arguments);
}

/// Only a card that avoids an instruction runs it, and such a card runs the PTX.
template <typename Shape, typename Formats>
__global__ void __launch_bounds__(threads, 2)
    multiply_dots_kernel(const __grid_constant__ Arguments arguments) {
#ifdef KAMERTON_MAY_LOSE_FMA
  multiply_block<Shape, Formats, ByteUnit::dot_products>(arguments);
#else
  __trap();
#endif
}

int stage_bytes_of(BlockShape shape, int tile_bytes) {
  int bytes = 0;
  with_config<Configs>(shape, [&](auto config) { bytes = config.stage_bytes(tile_bytes); });
  return bytes;
}

}  // namespace

std::span<const BlockShape> int8_shapes() {
  static const auto all = [] {
    std::vector shapes(shapes_of<Configs>().begin(), shapes_of<Configs>().end());
    shapes.insert(shapes.end(), large_int8_shapes().begin(), large_int8_shapes().end());
    return shapes;
  }();
  return all;
}

bool int8_suits(const Hardware& hardware, BlockShape shape, int tile_bytes, bool coded) {
  if ((coded || !hardware.instructions.int8_mma) &&
      std::ranges::count(shapes_of<FewConfigs>(), shape) == 0) {
    return false;
  }
  return shape.rows == large_int8_rows
             ? large_int8_suits(hardware, shape, tile_bytes)
             : stage_bytes_of(shape, tile_bytes) <= hardware.block_shared_bytes;
}

void multiply_int8(Stream& stream, const Hardware& hardware, BlockShape shape,
                   const Operand& operand, const Product& product) {
  if (shape.rows == large_int8_rows) {
    multiply_int8_large(stream, hardware, shape, operand, product);
    return;
  }
  const int blocks = product.bands(shape.rows / tile_rows) * operand.most_blocks(shape.tokens);
  const int stage_bytes = stage_bytes_of(shape, product.largest_tile_bytes());
  // Two resident blocks hide each other's barriers, which is worth more than a deeper ring.
  const int stages = std::clamp(hardware.half_shared_bytes() / stage_bytes, 1, max_copy_stages);
  const auto launch = [&](void (*kernel)(Arguments)) {
    stream.launch(kernel, {dim3(blocks), threads, stages * stage_bytes},
                  {operand, product, stages});
  };
  if (hardware.instructions.int8_mma) {
    with_kernel<Configs, FewConfigs>(shape, product, [&](auto config, auto formats) {
      launch(multiply_int8_kernel<decltype(config), decltype(formats)>);
    });
  } else {
    with_kernel<FewConfigs, FewConfigs>(shape, product, [&](auto config, auto formats) {
      launch(multiply_dots_kernel<decltype(config), decltype(formats)>);
    });
  }
}

}  // namespace kamerton::cuda
