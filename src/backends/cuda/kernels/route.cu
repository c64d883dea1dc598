// Route as a kernel of its own, where it has no product to ride with. It is one launch.
//
// With few tokens, its time is all latency. A block holds one expert's weights, or four, before its
// input exists, so a logit takes one round of loads. It posts that to a mailbox, which one more
// block is watching, so nobody waits for a fence.
//
// With many, it is a product of floats. A block's tokens and experts pass through shared memory, a
// thread sums 4 by 8 of their logits over its quarter of the columns, and the next columns are on
// their way to registers meanwhile. The last block to finish a group of tokens chooses for them.

#include "backends/cuda/kernels/route.cuh"

namespace kamerton::cuda {
namespace {

struct Arguments {
  Routing routing;
  int working_blocks;  ///< For each token, or group of them.
};

constexpr int few_warps = 12;
constexpr int few_threads = few_warps * warp_size;

template <int Experts>
__device__ void post_logits(const Router& router, volatile uint32_t* mailbox) {
  __shared__ float totals[Experts + 1][few_warps];  // The last are the input's squares.
  const int width = padded_width(router.input.width);
  const float* input = router.input.rows + std::size_t{blockIdx.y} * router.input.width;
  const int first_expert = blockIdx.x * Experts;
  float sums[Experts + 1] = {};
  for (int first = 0; first < width; first += few_threads * 8) {
    const int column = first + threadIdx.x * 8;
    Piece rows[Experts];
#pragma unroll
    for (int i = 0; i < Experts; ++i) {
      rows[i] = Piece::load_aligned(router.matrix + min(first_expert + i, router.experts) * width,
                                    column, width);
    }
    await_inputs();
    const Piece x = Piece::load(input, column, router.input.width);
#pragma unroll
    for (int i = 0; i <= Experts; ++i) {
      sums[i] += x.dot(i < Experts ? rows[i] : x);
    }
  }
#pragma unroll
  for (int i = 0; i <= Experts; ++i) {
    totals[i][warp_index()] = lanes_sum(sums[i]);
  }
  __syncthreads();
  if (threadIdx.x < Experts && first_expert + threadIdx.x < router.rows()) {
    float dot = 0;
    float squares = 0;
#pragma unroll
    for (int warp = 0; warp < few_warps; ++warp) {
      dot += totals[threadIdx.x][warp];
      squares += totals[Experts][warp];
    }
    mailbox[first_expert + threadIdx.x] = __float_as_uint(dot * logit_factor(router, squares));
  }
}

template <int Slots>
__device__ void collect_and_choose(const Router& router, volatile uint32_t* mailbox) {
  __shared__ float logits[Slots * warp_size + 1];
  for (const float* values : {router.bias, router.choice_bias, router.expert_scales}) {
    for (int index = threadIdx.x; values != nullptr && index < router.experts;
         index += few_threads) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(values + index));
    }
  }
  await_inputs();
  for (int index = threadIdx.x; index < router.rows(); index += few_threads) {
    uint32_t mail;
    do {
      mail = mailbox[index];
    } while (mail == Router::no_mail);
    logits[index] = __uint_as_float(mail);
    mailbox[index] = Router::no_mail;
  }
  __syncthreads();
  if (warp_index() == 0) {
    choose<Slots>(router, logits, router.output + blockIdx.y * (2 * router.used + 1));
  }
}

/// Blocks start in order, so those that the watcher waits for are never held up by it.
template <int Slots, int Experts>
__global__ void __launch_bounds__(few_threads, 2)
    route_few_kernel(const __grid_constant__ Arguments arguments) {
  const Router& router = arguments.routing.router;
  uint32_t* mailbox = router.mailboxes + blockIdx.y * (router.experts + 1);
  start_next_kernel();
  if (blockIdx.x < arguments.working_blocks) {
    post_logits<Experts>(router, mailbox);
  } else if (blockIdx.x == arguments.working_blocks) {
    collect_and_choose<Slots>(router, mailbox);
  } else {
    await_inputs();
  }
}

constexpr int warps = 8;
constexpr int threads = warps * warp_size;
constexpr int block_tokens = 32;
constexpr int block_experts = 64;
constexpr int chunk_columns = 64;
constexpr int quarters = 4;

union Tiles {
  /// The tokens and then the experts. The padding spreads neighbouring rows over the banks.
  float rows[block_tokens + block_experts][chunk_columns + 4];
  float sums[quarters][block_tokens][block_experts + 8];
};

/// A thread's tokens and its experts each lie eight apart.
__device__ void multiply_chunk(const Tiles& tiles, float (&sums)[4][8]) {
  const int first_column = threadIdx.x / 64 * (chunk_columns / quarters);
#pragma unroll
  for (int offset = 0; offset < chunk_columns / quarters; offset += 4) {
    const auto load = [&](int row) {
      return *reinterpret_cast<const float4*>(&tiles.rows[row][first_column + offset]);
    };
    float4 inputs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      inputs[i] = load(threadIdx.x / 8 % 8 + 8 * i);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float4 w = load(block_tokens + threadIdx.x % 8 + 8 * j);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4& x = inputs[i];
        sums[i][j] = fmaf(x.w, w.w, fmaf(x.z, w.z, fmaf(x.y, w.y, fmaf(x.x, w.x, sums[i][j]))));
      }
    }
  }
}

/// Leaves each quarter's sums in the tiles. Returns the sum of squares of token `threadIdx.x / 8`.
__device__ float multiply_block(const Routing& routing, Tiles& tiles) {
  const Router& router = routing.router;
  const int width = padded_width(router.input.width);
  const int row = threadIdx.x / 8;
  const int column = threadIdx.x % 8 * 8;
  const std::size_t token = min(blockIdx.y * block_tokens + row, routing.tokens - 1);
  Piece held[3];
  const auto request = [&](int first) {
    held[0] = Piece::load(router.input.rows + token * router.input.width, first + column,
                          router.input.width);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int expert = min(blockIdx.x * block_experts + i * 32 + row, router.experts);
      held[1 + i] = Piece::load_aligned(router.matrix + expert * width, first + column, width);
    }
  };

  float sums[4][8] = {};
  float squares = 0;
  request(0);
  for (int first = 0; first < width; first += chunk_columns) {
    squares += held[0].sum_of_squares();
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      held[i].store(tiles.rows[i * 32 + row], column, chunk_columns);
    }
    __syncthreads();
    request(first + chunk_columns);
    multiply_chunk(tiles, sums);
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    tiles.sums[threadIdx.x / 64][row % 8 + i / 8 * 8][threadIdx.x % 8 + i % 8 * 8] =
        sums[i / 8][i % 8];
  }
  __syncthreads();
  return lanes_sum<8>(squares);
}

__global__ void __launch_bounds__(threads, 2)
    route_many_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ __align__(16) Tiles tiles;
  const Routing& routing = arguments.routing;
  const Router& router = routing.router;
  start_next_kernel();
  await_inputs();
  const float factor = logit_factor(router, multiply_block(routing, tiles));
  const int first_token = blockIdx.y * block_tokens;
  const int tokens = min(block_tokens, routing.tokens - first_token);
  const int own = threadIdx.x / 8;
  for (int index = threadIdx.x % 8; own < tokens && index < block_experts; index += 8) {
    float sum = 0;
#pragma unroll
    for (const auto& quarter : tiles.sums) {
      sum += quarter[own][index];
    }
    if (const int expert = blockIdx.x * block_experts + index; expert < router.rows()) {
      routing.logits[(first_token + own) * (router.experts + 1) + expert] = sum * factor;
    }
  }
  if (arrived_last(router.arrivals[blockIdx.y], arguments.working_blocks)) {
    for (int token = warp_index(); token < tokens; token += warps) {
      choose_for(routing, first_token + token);
    }
  }
}

template <int Slots, int Experts>
void route_few(Stream& stream, const Hardware& hardware, bool share_multiprocessor,
               const Routing& routing) {
  const int blocks = divide_up(routing.router.rows(), Experts);
  LaunchShape shape{dim3(blocks + 1, routing.tokens), few_threads};
  if (share_multiprocessor && routing.tokens == 1) {
    constexpr int static_floats = (Experts + 1) * few_warps + Slots * warp_size + 1;
    take_half_of_each(hardware, shape, round_up<int>(static_floats * sizeof(float), 128));
  }
  stream.launch(route_few_kernel<Slots, Experts>, shape, {routing, blocks});
}

}  // namespace

void route(Stream& stream, const Hardware& hardware, bool share_multiprocessor,
           const Routing& routing) {
  const int experts = routing.router.experts;
  if (routing.tokens <= Router::few_tokens) {
    const auto launch = experts <= warp_size       ? route_few<1, 1>
                        : experts <= 4 * warp_size ? route_few<4, 1>
                                                   : route_few<lane_experts, 4>;
    launch(stream, hardware, share_multiprocessor, routing);
    return;
  }
  const int blocks = divide_up(routing.router.rows(), block_experts);
  LaunchShape shape{dim3(blocks, divide_up(routing.tokens, block_tokens)), threads};
  if (blocks * shape.grid.y <= hardware.multiprocessors) {
    // Otherwise the first multiprocessors that the kernel before gives up would get two each.
    shape.shared_bytes =
        std::min<int>(hardware.half_shared_bytes(), hardware.block_shared_bytes - sizeof(Tiles));
  }
  stream.launch(route_many_kernel, shape, {routing, blocks});
}

}  // namespace kamerton::cuda
