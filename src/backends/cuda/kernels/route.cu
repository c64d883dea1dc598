// Route as a kernel of its own, where it has no product to ride with.
//
// A warp computes the logits of a few experts for a few tokens. The last block to finish a group of
// tokens chooses for them, a warp for each, so the op is one launch.

#include "backends/cuda/kernels/route.cuh"

namespace kamerton::cuda {
namespace {

constexpr int warps = 8;

struct Arguments {
  Routing routing;
  int working_blocks;  ///< For each group of tokens.
};

template <int Tokens, int Experts>
__global__ void __launch_bounds__(warps* warp_size, 2)
    route_kernel(const __grid_constant__ Arguments arguments) {
  const Routing& routing = arguments.routing;
  const int warp = warp_index();
  start_next_kernel();
  if (blockIdx.x >= arguments.working_blocks) {
    await_inputs();
    return;
  }
  compute_logits<Tokens, Experts, Tokens == 1 ? 4 : 1>(routing, blockIdx.y * Tokens,
                                                       (blockIdx.x * warps + warp) * Experts);
  const int token = blockIdx.y * Tokens + warp;
  if (arrived_last(routing.router.arrivals[blockIdx.y], arguments.working_blocks) &&
      warp < Tokens && token < routing.tokens) {
    choose_for(routing, token);
  }
}

template <int Tokens, int Experts>
void launch(Stream& stream, const Hardware& hardware, bool share_multiprocessor,
            const Routing& routing) {
  const int blocks = divide_up(routing.router.rows(), warps * Experts);
  LaunchShape shape{dim3(blocks, divide_up(routing.tokens, Tokens)), warps * warp_size};
  if (share_multiprocessor && routing.tokens == 1) {
    take_half_of_each(hardware, shape);
  }
  stream.launch(route_kernel<Tokens, Experts>, shape, {routing, blocks});
}

}  // namespace

void route(Stream& stream, const Hardware& hardware, bool share_multiprocessor,
           const Routing& routing) {
  (routing.tokens <= 64 ? launch<1, 1> : launch<warps, 4>)(stream, hardware, share_multiprocessor,
                                                           routing);
}

}  // namespace kamerton::cuda
