#include "backends/cuda/kernels/batch.h"
#include "backends/cuda/kernels/primitives.cuh"

namespace kamerton::cuda {
namespace {

constexpr int threads = batch_granule_bytes / sizeof(uint4);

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
  const PackedOutput* requests;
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

struct UnfoldArguments {
  Unfolding unfolding;
  const std::int32_t* positions;
};

/// A block takes a row. A sequence starts where the position is 0.
__global__ void unfold_kernel(const UnfoldArguments arguments) {
  const auto& [input, output, width, before, after] = arguments.unfolding;
  const std::ptrdiff_t row = blockIdx.x;
  const int first = arguments.positions[row] == 0 ? 0 : -before;
  const int end = row + 1 == gridDim.x || arguments.positions[row + 1] == 0 ? width : width + after;
  start_next_kernel();
  await_inputs();
  for (int column = static_cast<int>(threadIdx.x) - before; column < width + after;
       column += threads) {
    output[row * (before + width + after) + before + column] =
        column >= first && column < end ? input[row * width + column] : 0;
  }
}

}  // namespace

void unfold_rows(Stream& stream, const DeviceBatch& batch, const Unfolding& unfolding) {
  stream.launch(unfold_kernel, {dim3(batch.rows), threads}, {unfolding, batch.positions});
}

void fetch_batch(Stream& stream, const std::byte* pinned, std::byte* device) {
  stream.fence();
  stream.launch(fetch_words, {dim3(1), threads},
                {reinterpret_cast<const uint4*>(pinned), reinterpret_cast<uint4*>(device)});
  stream.fence();
}

void keep_outputs(Stream& stream, const DeviceBatch& batch, float* rows, int width) {
  stream.launch(keep_rows, {dim3(divide_up(width, threads)), threads},
                {batch.requests, batch.outputs, rows, static_cast<std::size_t>(width)});
}

}  // namespace kamerton::cuda
