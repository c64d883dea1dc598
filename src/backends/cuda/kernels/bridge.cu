// From one cuBLAS product's raw sums to the next one's operand.
//
// As separate kernels, the epilogue, the norm and the conversion to halves each make a trip through
// memory, which costs an encoder about as much as its products do. Here a block holds one token's
// row in registers throughout, and stores only the floats that a later op will read.

#include "backends/cuda/kernels/bridge.h"
#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/piece.cuh"

namespace kamerton::cuda {
namespace {

constexpr int held_pieces = 2;
constexpr int max_threads = widest_bridge / (8 * held_pieces);

/// A thread's share of a row. Pieces beyond the row are zeros.
struct Share {
  Piece pieces[held_pieces] = {};
  int width;

  template <typename Function>
  __device__ void for_each(const Function& function) {
#pragma unroll
    for (int i = 0; i < held_pieces; ++i) {
      if (const int column = (threadIdx.x + i * blockDim.x) * 8; column < width) {
        function(pieces[i], column);
      }
    }
  }

  __device__ void load(const float* row) {
    for_each([&](Piece& piece, int column) { piece = Piece::load_aligned(row, column, width); });
  }

  __device__ void add(const float* row) {
    for_each(
        [&](Piece& piece, int column) { piece.add(Piece::load_aligned(row, column, width), 1); });
  }

  __device__ void store(float* row) {
    for_each([&](const Piece& piece, int column) { piece.store(row, column, width); });
  }
};

/// Gives lane i of every warp the value of warp i, or 0. The whole block calls it.
__device__ float gather_warps(float value) {
  __shared__ float values[max_threads / warp_size];
  __syncthreads();
  values[warp_index()] = value;
  __syncthreads();
  return lane_index() * warp_size < blockDim.x ? values[lane_index()] : 0;
}

template <typename Function>
__device__ float mean_of(Share& share, const Function& sum_of) {
  float sum = 0;
  share.for_each([&](const Piece& piece, int) { sum += sum_of(piece); });
  return __fdividef(lanes_sum(gather_warps(lanes_sum(sum))), static_cast<float>(share.width));
}

__device__ void finish_product(const Bridge& bridge, std::size_t token, Share& share) {
  const Product& product = bridge.product;
  float* output = product.output + token * share.width;
  const float scale = bridge.operand.token_scales[token];
  share.load(bridge.raw.values + token * bridge.raw.stride);
  share.for_each([&](Piece& piece, int column) {
    piece.finish(scale, product.parts[0].bias, column, share.width);
  });
  if (product.epilogue == Epilogue::add) {
    share.add(output);
  } else {
    share.for_each([&](Piece& piece, int) {
#pragma unroll
      for (float& value : piece.values) {
        value = activate(product, value);
      }
    });
  }
  if (bridge.stores_product) {
    share.store(output);
  }
}

__device__ void normalize(const NormLayer& norm, Share& share) {
  if (norm.centered) {
    const float mean = mean_of(share, [](const Piece& piece) { return piece.sum(); });
    share.for_each([&](Piece& piece, int) {
#pragma unroll
      for (float& value : piece.values) {
        value -= mean;
      }
    });
  }
  const float factor = rsqrtf(
      mean_of(share, [](const Piece& piece) { return piece.sum_of_squares(); }) + norm.epsilon);
  share.for_each([&](Piece& piece, int column) {
    piece.scale(factor);
    piece.multiply(Piece::load_aligned(norm.weight, column, share.width));
  });
  if (norm.bias != nullptr) {
    share.add(norm.bias);
  }
}

__global__ void __launch_bounds__(max_threads)
    bridge_kernel(const __grid_constant__ Bridge bridge) {
  const std::size_t token = blockIdx.x;
  Share share{.width = bridge.width};
  start_next_kernel();
  await_inputs();
  if (bridge.raw.values != nullptr) {
    finish_product(bridge, token, share);
  } else {
    share.load(bridge.norm.input + token * share.width);
  }
  if (bridge.norm.weight != nullptr) {
    normalize(bridge.norm, share);
    if (bridge.stores_norm) {
      share.store(bridge.norm.output + token * share.width);
    }
  }

  float largest = 0;
  share.for_each(
      [&](const Piece& piece, int) { largest = fmaxf(largest, piece.largest_magnitude()); });
  // Past these barriers, every thread has read the token's old scale.
  largest = lanes_max(gather_warps(lanes_max(largest)));
  const float scale = fmaxf(largest, 1e-30F) * bridge.operand.scale_per_largest;
  if (threadIdx.x == 0) {
    bridge.operand.token_scales[token] = scale;
  }
  const float factor = 1 / scale;
  std::byte* halves = bridge.operand.data + token * share.width * 2;
  share.for_each([&](const Piece& piece, int column) {
    at<uint4>(halves, column * 2) = piece.to_halves(factor);
  });
}

}  // namespace

void cross_bridge(Stream& stream, const Bridge& bridge) {
  const int threads = round_up(divide_up(bridge.width, 8 * held_pieces), warp_size);
  stream.launch(bridge_kernel, {dim3(bridge.operand.tokens), threads}, bridge);
}

}  // namespace kamerton::cuda
