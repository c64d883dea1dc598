#include "backends/cuda/kernels/primitives.cuh"
#include "backends/cuda/kernels/step.h"

namespace kamerton::cuda {
namespace {

constexpr int threads = step_granule_bytes / sizeof(uint4);

struct FetchArguments {
  const uint4* pinned;
  uint4* device;
};

/// A decode step fits one granule, so it costs a single round trip over the bus.
__global__ void fetch_words(const FetchArguments arguments) {
  __shared__ int words;
  const uint4 first = __ldcv(arguments.pinned + threadIdx.x);
  arguments.device[threadIdx.x] = first;
  if (threadIdx.x == 0) {
    words = static_cast<int>(first.x);
  }
  __syncthreads();
#pragma unroll 4
  for (int index = threads + threadIdx.x; index * 4 < words; index += threads) {
    arguments.device[index] = __ldcv(arguments.pinned + index);
  }
}

struct KeepArguments {
  const Request* requests;
  int outputs;
  float* rows;
  std::size_t width;
};

/// A thread moves one column. Rows only move up, so ascending order is safe in place.
__global__ void keep_rows(const KeepArguments arguments) {
  const auto& [requests, outputs, rows, width] = arguments;
  const int column = blockIdx.x * threads + threadIdx.x;
  start_next_kernel();
  await_inputs();
  for (int index = 0; index < outputs && column < width; ++index) {
    rows[index * width + column] = rows[requests[index].row * width + column];
  }
}

}  // namespace

void fetch_step(Stream& stream, const std::byte* pinned, std::byte* device) {
  stream.fence();
  stream.launch(fetch_words, {dim3(1), threads},
                {reinterpret_cast<const uint4*>(pinned), reinterpret_cast<uint4*>(device)});
  stream.fence();
}

void keep_outputs(Stream& stream, const Step& step, float* rows, int width) {
  stream.launch(keep_rows, {dim3(divide_up(width, threads)), threads},
                {step.requests, step.outputs, rows, static_cast<std::size_t>(width)});
}

}  // namespace kamerton::cuda
