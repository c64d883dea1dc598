// Route as a kernel of its own, where it has no product to ride with. It is one launch.
//
// With few tokens, its time is all latency. A block holds one expert's weights, or four, before its
// input exists, so a logit takes one round of loads. It posts that to a mailbox, which one more
// block is watching, so nobody waits for a fence.
//
// With many, a warp computes the logits of a few experts for a few tokens. The last block to finish
// a group of tokens chooses for them, a warp for each.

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
constexpr int warp_experts = 4;

__global__ void __launch_bounds__(warps* warp_size, 2)
    route_many_kernel(const __grid_constant__ Arguments arguments) {
  const Routing& routing = arguments.routing;
  const int warp = warp_index();
  start_next_kernel();
  compute_logits<warps, warp_experts, 1>(routing, blockIdx.y * warps,
                                         (blockIdx.x * warps + warp) * warp_experts);
  const int token = blockIdx.y * warps + warp;
  if (arrived_last(routing.router.arrivals[blockIdx.y], arguments.working_blocks) &&
      token < routing.tokens) {
    choose_for(routing, token);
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
  const int blocks = divide_up(routing.router.rows(), warps * warp_experts);
  stream.launch(route_many_kernel,
                {dim3(blocks, divide_up(routing.tokens, warps)), warps * warp_size},
                {routing, blocks});
}

}  // namespace kamerton::cuda
