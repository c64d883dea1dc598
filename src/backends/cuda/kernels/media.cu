// The ops around a tower. Each reads and writes its rows once, so memory bounds them all: a block
// takes a row, neighbouring threads take neighbouring columns, and each keeps several loads in
// flight.

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/media.h"

namespace kamerton::cuda {
namespace {

constexpr int threads = 256;
constexpr int columns_in_flight = 4;

/// output[column] = value_at(column), which may read that element of the output.
template <typename Function>
__device__ void fill_row(float* output, int width, const Function& value_at) {
  for (int first = threadIdx.x; first < width; first += columns_in_flight * threads) {
    float values[columns_in_flight];
#pragma unroll
    for (int i = 0; i < columns_in_flight; ++i) {
      values[i] = value_at(min(first + i * threads, width - 1));
    }
#pragma unroll
    for (int i = 0; i < columns_in_flight; ++i) {
      if (first + i * threads < width) {
        output[first + i * threads] = values[i];
      }
    }
  }
}

struct SpliceArguments {
  SpliceLayer layer;
  const std::int32_t* sources;
};

__global__ void splice_kernel(const __grid_constant__ SpliceArguments arguments) {
  const SpliceLayer& layer = arguments.layer;
  const std::ptrdiff_t source = arguments.sources[blockIdx.x];
  start_next_kernel();
  await_inputs();
  if (source >= 0) {
    const float* input = layer.source + source * layer.source_width;
    float* output = layer.output + std::size_t{blockIdx.x} * layer.width;
    fill_row(output, layer.width,
             [&](int column) { return input[column] + (layer.accumulates ? output[column] : 0); });
  }
}

__global__ void gather_kernel(const __grid_constant__ GatherLayer layer) {
  const float* taps = layer.taps + std::size_t{blockIdx.x} * 2 * layer.tap_count;
  float* output = layer.output + std::size_t{blockIdx.x} * layer.width;
  start_next_kernel();
  await_inputs();
  fill_row(output, layer.width, [&](int column) {
    float sum = output[column];
    for (int tap = 0; tap < layer.tap_count; ++tap) {
      const std::size_t entry = min(max(static_cast<int>(taps[tap]), 0), layer.entries - 1);
      sum += taps[layer.tap_count + tap] * __ldg(layer.table + entry * layer.width + column);
    }
    return sum;
  });
}

__global__ void fold_kernel(const __grid_constant__ FoldLayer layer) {
  const std::size_t first = std::size_t{blockIdx.x} * layer.width;
  const float* input = layer.input + first * layer.averaged;
  const float share = layer.averaged > 1 ? __fdividef(1, layer.averaged) : 1;
  start_next_kernel();
  await_inputs();
  fill_row(layer.output + first, layer.width, [&](int column) {
    float sum = 0;
    for (int row = 0; row < layer.averaged; ++row) {
      sum += input[row * layer.width + column];
    }
    return sum * share;
  });
}

__global__ void pointwise_kernel(const __grid_constant__ PointwiseLayer layer) {
  const float* input = layer.input + std::size_t{blockIdx.x} * layer.input_pitch;
  Product gate;
  gate.set_nonlinearity(layer.gate);
  const auto mapped = [&](int column) {
    float value = input[column];
    value *= layer.scales != nullptr ? __ldg(layer.scales + column) : 1;
    value += layer.bias != nullptr ? __ldg(layer.bias + column) : 0;
    if (layer.low != nullptr) {  // NaN stays NaN.
      const float low = __ldg(layer.low + column);
      const float high = __ldg(layer.high + column);
      value = value < low ? low : value > high ? high : value;
    }
    return value;
  };
  start_next_kernel();
  await_inputs();
  fill_row(layer.output + std::size_t{blockIdx.x} * layer.output_pitch, layer.width,
           [&](int column) {
             return layer.gated ? activate(gate, mapped(column), mapped(layer.width + column))
                                : mapped(column);
           });
}

}  // namespace

void splice_rows(Stream& stream, const SpliceLayer& layer, const std::int32_t* sources, int rows) {
  stream.launch(splice_kernel, {dim3(rows), threads}, {layer, sources});
}

void gather_rows(Stream& stream, const GatherLayer& layer, int rows) {
  stream.launch(gather_kernel, {dim3(rows), threads}, layer);
}

void fold_rows(Stream& stream, const FoldLayer& layer, int outputs) {
  stream.launch(fold_kernel, {dim3(outputs), threads}, layer);
}

void map_rows(Stream& stream, const PointwiseLayer& layer, int rows) {
  stream.launch(pointwise_kernel, {dim3(rows), threads}, layer);
}

}  // namespace kamerton::cuda
