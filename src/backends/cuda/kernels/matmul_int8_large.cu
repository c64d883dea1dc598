// Quantised matrices times a large batch, on int8 tensor cores: prefill on all but Hopper.
//
// A block fills a multiprocessor with 256 rows by up to 128 tokens. Each warp takes 32 rows through
// all the tokens, so widening a weight serves sixteen instructions, and each byte from L2 serves
// over a hundred multiplications.
//
// That must fit the 99 KiB of a gaming card, so a step is one quad. The operand has two buffers. A
// tile has one, which only its warp uses: while one quad is multiplied, the other is replaced.
//
// Turing has 64 KiB, and cannot copy behind a thread's back. So the next quad waits in registers,
// and one buffer does for the operand.

#include "backends/cuda/kernels/int8_product.cuh"

namespace kamerton::cuda {
namespace {

constexpr int fragments = 2;
constexpr int band_tiles = large_int8_rows / tile_rows;
constexpr int threads = band_tiles / fragments * warp_size;

template <int Groups>
struct Config {
  static constexpr int groups = Groups;
  static constexpr BlockShape shape{large_int8_rows, groups * 8};
};

/// Larger tiles leave room for fewer tokens. Only Turing needs the last.
using Configs = std::tuple<Config<16>, Config<12>, Config<8>>;

constexpr int operand_buffers(int architecture) {
  return architecture < 80 ? 1 : 2;
}

constexpr int count_shared_bytes(int architecture, BlockShape shape, int tile_bytes) {
  return band_tiles * tile_bytes +
         operand_buffers(architecture) * shape.tokens / 8 * Int8Layout::quad_bytes;
}

/// Tiles of 0 bytes ask whether there is one for any format.
constexpr bool has_kernel(int architecture, BlockShape shape, int tile_bytes) {
  return architecture >= 80
             ? shape.tokens > 64
             : count_shared_bytes(architecture, shape, tile_bytes) <= least_block_shared_bytes;
}

#ifdef __CUDA_ARCH__
constexpr int own_architecture = __CUDA_ARCH__ / 10;
#else
constexpr int own_architecture = 0;
#endif

struct Arguments {
  Operand operand;
  Product product;
};

constexpr int copy_threads = threads / band_tiles;

/// A copy to shared memory by half a warp. It may wait in registers until `land`.
template <int Bytes>
class Copy {
 public:
  __device__ void request(std::byte* shared, const std::byte* global) {
    if constexpr (own_architecture >= 80) {
      copy_together<Bytes, copy_threads>(shared, global, threadIdx.x % copy_threads);
    } else {
      for_own_vectors([&](uint4& held, int offset) { held = __ldcg(&at<uint4>(global, offset)); });
    }
  }

  __device__ void land(std::byte* shared) {
    if constexpr (own_architecture < 80) {
      for_own_vectors([&](uint4& held, int offset) { at<uint4>(shared, offset) = held; });
    }
  }

 private:
  static constexpr int stride = copy_threads * sizeof(uint4);

  template <typename Function>
  __device__ void for_own_vectors(const Function& function) {
#pragma unroll
    for (int index = 0; index * stride < Bytes; ++index) {
      const int offset = index * stride + threadIdx.x % copy_threads * sizeof(uint4);
      if ((index + 1) * stride <= Bytes || offset < Bytes) {
        function(held_[index], offset);
      }
    }
  }

  uint4 held_[Bytes / stride + 1];
};

/// A quad's planes. The first quad brings the scales of both.
template <typename Block>
class QuadCopy {
 public:
  __device__ void request(std::byte* shared, const std::byte* tile, int quad) {
    for_each_copy(quad,
                  [&](auto& copy, int offset) { copy.request(shared + offset, tile + offset); });
  }

  __device__ void land(std::byte* shared, int quad) {
    for_each_copy(quad, [&](auto& copy, int offset) { copy.land(shared + offset); });
  }

 private:
  using Layout = Tile<Block>;
  static constexpr int extra_bytes = Layout::extra_bits * plane_bytes;
  static constexpr int value_bytes = Layout::scale_planes / 2 - extra_bytes;

  template <typename Function>
  __device__ void for_each_copy(int quad, const Function& function) {
    function(values_, quad * value_bytes);
    function(extra_, Layout::extra_planes + quad * extra_bytes);
    if (quad == 0) {
      function(scales_, Layout::scale_planes);
    }
  }

  Copy<value_bytes> values_;
  Copy<extra_bytes> extra_;
  Copy<Layout::bytes - Layout::scale_planes> scales_;
};

template <typename Shape, typename Block>
__device__ void accumulate(float (&sums)[fragments][Shape::groups][4], const Arguments& arguments,
                           const Band<band_tiles>& band, const TokenBlock& tokens,
                           std::byte* shared) {
  constexpr int tile_bytes = Tile<Block>::bytes;
  constexpr int buffers = operand_buffers(own_architecture);
  constexpr int operand_bytes = Shape::groups * Int8Layout::quad_bytes;
  const int steps = 2 * arguments.product.parts[0].matrix.column_tiles();
  const int first_fragment = warp_index() * fragments;
  std::byte* tiles = shared + buffers * operand_bytes;

  // The same threads copy a slot of the band and a group of the operand.
  const int slot = threadIdx.x / copy_threads;
  const std::byte* weights = band.source(slot, tokens.expert);
  const int group = min(slot, Shape::groups - 1);
  const std::byte* inputs = Int8Layout::group(arguments.operand, 0, tokens.first / 8 + group);
  const std::ptrdiff_t input_stride =
      Int8Layout::group(arguments.operand, 1, 0) - arguments.operand.data;
  QuadCopy<Block> next_weights;
  Copy<Int8Layout::quad_bytes> next_operand;
  const auto operand_of = [&](int quad) { return shared + quad % buffers * operand_bytes; };
  const auto request_weights = [&](int quad) {
    next_weights.request(tiles + slot * tile_bytes, weights, quad);
  };
  const auto request_operand = [&](int quad) {
    next_operand.request(operand_of(quad) + group * Int8Layout::quad_bytes,
                         inputs + quad * Int8Layout::quad_bytes);
    commit_copies();
  };
  const auto land = [&](int quad) {
    next_weights.land(tiles + slot * tile_bytes, quad);
    next_operand.land(operand_of(quad) + group * Int8Layout::quad_bytes);
  };

  request_weights(0);
  await_inputs();
  request_operand(0);
  land(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int quad = step % 2;
    await_copies<0>();
    __syncthreads();
    QuadWeights<Block, fragments> own(band, tiles, first_fragment, quad);
    __syncwarp();
    // The last step requests the last tile again, so that no branch parts the copies from the sums.
    const bool moves_on = quad == 1 && step + 1 < steps;
    weights += moves_on ? tile_bytes : 0;
    inputs += moves_on ? input_stride : 0;
    request_weights(1 - quad);
    request_operand(1 - quad);
    if (quad == 0) {
      add_offsets<Block, Int8Layout::quad_bytes>(sums, band, tiles, first_fragment, operand_of(0));
    }
    own.template multiply<Int8Layout::quad_bytes>(sums, operand_of(quad));
    if constexpr (buffers == 1) {
      __syncthreads();
    }
    land(1 - quad);
  }
  await_copies<0>();
}

template <typename Shape>
__device__ __forceinline__ void multiply_block(const Arguments& arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  start_next_kernel();
  // Neighbouring blocks share their weights.
  const int token_blocks = count_token_blocks(arguments.operand, Shape::groups * 8);
  if (blockIdx.x >= token_blocks * arguments.product.bands(band_tiles)) {
    return;
  }
  const Band<band_tiles> band(arguments.product, blockIdx.x / token_blocks);
  const TokenBlock tokens =
      find_token_block(arguments.operand, blockIdx.x % token_blocks, Shape::groups * 8);

  float sums[fragments][Shape::groups][4] = {};
  with_format(quant::QuantizedFormats{}, band.format(), [&]<typename Block>(Block) {
    if constexpr (has_kernel(own_architecture, Shape::shape, Tile<Block>::bytes)) {
      accumulate<Shape, Block>(sums, arguments, band, tokens, shared);
    }
  });
#pragma unroll
  for (int fragment = 0; fragment < fragments; ++fragment) {
    band.template store_scaled<Shape::groups / 2>(warp_index() * fragments + fragment,
                                                  sums[fragment], arguments.operand, tokens.first,
                                                  tokens.end);
  }
}

template <typename Shape>
__global__ void __launch_bounds__(threads, 1)
    multiply_int8_large_kernel(const __grid_constant__ Arguments arguments) {
  if constexpr (has_kernel(own_architecture, Shape::shape, 0)) {
    multiply_block<Shape>(arguments);
  } else {
    __trap();
  }
}

}  // namespace

std::span<const BlockShape> large_int8_shapes() {
  return shapes_of<Configs>();
}

bool large_int8_suits(const Hardware& hardware, BlockShape shape, int tile_bytes) {
  return has_kernel(hardware.architecture, shape, tile_bytes) &&
         count_shared_bytes(hardware.architecture, shape, tile_bytes) <=
             hardware.block_shared_bytes;
}

void multiply_int8_large(Stream& stream, const Hardware& hardware, BlockShape shape,
                         const Operand& operand, const Product& product) {
  const int blocks = product.bands(band_tiles) * operand.most_blocks(shape.tokens);
  const int shared_bytes =
      count_shared_bytes(hardware.architecture, shape, product.largest_tile_bytes());
  with_config<Configs>(shape, [&](auto config) {
    stream.launch(multiply_int8_large_kernel<decltype(config)>,
                  {dim3(blocks), threads, shared_bytes}, {operand, product});
  });
}

}  // namespace kamerton::cuda
