#include "backends/cuda/kernels/primitives.cuh"
#include "backends/cuda/kernels/probe.h"

namespace kamerton::cuda {
namespace {

constexpr int threads = 512;
constexpr int chains = 8;
constexpr int rounds = 4096;

struct Arguments {
  uint4* buffer;
  std::size_t vectors;
};

/// Keeps a result alive with a store that almost never happens.
__device__ void consume(const Arguments& arguments, uint32_t result) {
  if (result == 0x9E3779B9U) {
    arguments.buffer->x = result;
  }
}

__global__ void read_vectors(const Arguments arguments) {
  uint32_t digest = 0;
  const std::size_t stride = gridDim.x * threads;
#pragma unroll 8
  for (std::size_t i = blockIdx.x * threads + threadIdx.x; i < arguments.vectors; i += stride) {
    const uint4 words = __ldcs(arguments.buffer + i);
    digest ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  consume(arguments, digest);
}

__global__ void multiply_registers(const Arguments arguments) {
  const uint32_t noise = (threadIdx.x + 1) * 0x85EBCA6BU;
  int sums[chains][4] = {};
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int chain = 0; chain < chains; ++chain) {
      multiply_bytes<true>(sums[chain], {noise, ~noise, noise * 3, noise * 5}, noise + chain,
                           noise);
    }
  }
  uint32_t digest = 0;
#pragma unroll
  for (const auto& chain : sums) {
    digest ^= chain[0] ^ chain[1] ^ chain[2] ^ chain[3];
  }
  consume(arguments, digest);
}

}  // namespace

int loaded_architecture() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, read_vectors), "load its kernels");
  return attributes.ptxVersion;
}

void probe_reading(Stream& stream, const Hardware& hardware, std::byte* buffer, std::size_t bytes) {
  stream.launch(read_vectors, {dim3(hardware.multiprocessors * 4), threads},
                {reinterpret_cast<uint4*>(buffer), bytes / sizeof(uint4)});
}

double probe_int8(Stream& stream, const Hardware& hardware, std::byte* sink) {
  const int blocks = hardware.multiprocessors * 2;
  stream.launch(multiply_registers, {dim3(blocks), threads}, {reinterpret_cast<uint4*>(sink), 0});
  return 2.0 * 16 * 8 * 32 * chains * rounds * blocks * (threads / warp_size);
}

}  // namespace kamerton::cuda
