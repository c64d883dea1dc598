#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/probe.h"

namespace kamerton::cuda {
namespace {

constexpr int warpgroups = 2;
constexpr int columns = 256;
constexpr int operand_bytes = columns * 128;
constexpr int rounds = 4096;

/// Two small halves. A tensor core's speed depends on its power, and so on its bits changing.
__device__ uint32_t noise(uint32_t seed) {
  return (seed + 1) * 0x85EBCA6BU & 0xB7FFB7FFU;
}

__global__ void __launch_bounds__(warpgroups* warpgroup_size, 1) multiply_shared(float* sink) {
  extern __shared__ __align__(1024) std::byte shared[];
  for (int word = threadIdx.x; word < operand_bytes / 4; word += blockDim.x) {
    at<uint32_t>(shared, word * 4) = noise(word);
  }
  publish_shared_writes();
  __syncthreads();
  const uint32_t seed = threadIdx.x * 4;
  const uint4 rows = {noise(seed), noise(seed + 1), noise(seed + 2), noise(seed + 3)};
  float sums[columns / 8][4] = {};
  pin(sums);
  // Unrolled, it takes the assembler of CUDA 12.4 and earlier minutes.
#pragma unroll 1
  for (int round = 0; round < rounds; round += 4) {
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      start_product(sums, rows, describe_swizzled(shared) + step * 2);
    }
    commit_products();
    await_products<1>();
  }
  await_products<0>();
  pin(sums);
  *sink = sums[0][0];
}

}  // namespace

double probe_wgmma(Stream& stream, const Hardware& hardware, std::byte* sink) {
  stream.launch(multiply_shared,
                {dim3(hardware.multiprocessors), warpgroups * warpgroup_size, operand_bytes},
                reinterpret_cast<float*>(sink));
  return 2.0 * 64 * columns * 16 * rounds * warpgroups * hardware.multiprocessors;
}

}  // namespace kamerton::cuda
