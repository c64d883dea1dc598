// Halves times halves without tensor cores.
//
// A block takes 128 rows by 64 tokens, 64 columns at a time. Shared memory holds them as 16-byte
// pieces, [piece][row], so that neighbouring lanes read neighbouring rows. A thread multiplies 8
// rows by 4 tokens with half2 multiply-adds, which do two columns at once, and moves its sums into
// floats after each 64 columns.

#include "backends/cuda/kernels/matmul_half2.h"
#include "backends/cuda/kernels/primitives.cuh"

namespace kamerton::cuda {
namespace {

constexpr int side = 16;
constexpr int threads = side * side;
constexpr int own_rows = 8;
constexpr int own_tokens = 4;
constexpr int pieces = 8;

struct Arguments {
  Halves weights;
  Halves inputs;
  Sums sums;
};

/// The spare row spreads a row's pieces over the banks.
template <int Rows>
struct Slab {
  uint4 words[pieces][Rows + 1];

  /// What lies outside the matrix reads as zero.
  __device__ void load(const Halves& matrix, int first_row, int first_column) {
    const int piece = threadIdx.x % pieces;
    const int column = first_column + piece * 8;
#pragma unroll
    for (int own = 0; own < Rows; own += threads / pieces) {
      const int row = own + threadIdx.x / pieces;
      const std::size_t index = static_cast<std::size_t>(first_row + row) * matrix.width + column;
      words[piece][row] = first_row + row < matrix.rows && column < matrix.width
                              ? at<uint4>(matrix.data + 2 * index, 0)
                              : uint4{};
    }
  }
};

__global__ void __launch_bounds__(threads, 2) multiply_half2_kernel(const Arguments arguments) {
  __shared__ Slab<side * own_rows> weights;
  __shared__ Slab<side * own_tokens> inputs;
  const int first_token = blockIdx.x * side * own_tokens;
  const int first_row = blockIdx.y * side * own_rows;
  const auto row_of = [](int i) { return i * side + threadIdx.x % side; };
  const auto token_of = [](int i) { return i * side + threadIdx.x / side; };
  await_inputs();

  float sums[own_rows][own_tokens] = {};
  for (int column = 0; column < arguments.weights.width; column += pieces * 8) {
    __syncthreads();
    weights.load(arguments.weights, first_row, column);
    inputs.load(arguments.inputs, first_token, column);
    __syncthreads();
    __half2 partials[own_rows][own_tokens] = {};
#pragma unroll 2
    for (int piece = 0; piece < pieces; ++piece) {
#pragma unroll
      for (int i = 0; i < own_rows * own_tokens; ++i) {
        const uint4 weight = weights.words[piece][row_of(i / own_tokens)];
        const uint4 input = inputs.words[piece][token_of(i % own_tokens)];
        __half2& partial = partials[i / own_tokens][i % own_tokens];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          partial =
              __hfma2(as_halves(word_of(weight, word)), as_halves(word_of(input, word)), partial);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < own_rows * own_tokens; ++i) {
      const __half2 partial = partials[i / own_tokens][i % own_tokens];
      sums[i / own_tokens][i % own_tokens] += __half2float(__hadd(partial.x, partial.y));
    }
  }
#pragma unroll
  for (int i = 0; i < own_rows * own_tokens; ++i) {
    const int row = first_row + row_of(i / own_tokens);
    const std::size_t token = first_token + token_of(i % own_tokens);
    if (row < arguments.weights.rows && token < arguments.inputs.rows) {
      arguments.sums.values[token * arguments.sums.stride + row] =
          sums[i / own_tokens][i % own_tokens];
    }
  }
}

struct WidenArguments {
  Halves partials;
  bool adds;
  Sums sums;
};

__global__ void widen_kernel(const WidenArguments arguments) {
  const auto& [partials, adds, sums] = arguments;
  const std::size_t token = blockIdx.x;
  const int row = blockIdx.y * threads + threadIdx.x;
  await_inputs();
  if (row < partials.width) {
    float& sum = sums.values[token * sums.stride + row];
    sum = (adds ? sum : 0) +
          __half2float(at<__half>(partials.data + token * partials.width * 2, row * 2));
  }
}

}  // namespace

void multiply_half2(Stream& stream, const Halves& weights, const Halves& inputs, Sums sums) {
  const dim3 grid(divide_up(inputs.rows, side * own_tokens),
                  divide_up(weights.rows, side * own_rows));
  stream.launch(multiply_half2_kernel, {grid, threads}, {weights, inputs, sums});
}

void widen_partial_sums(Stream& stream, const Halves& partials, bool adds, Sums sums) {
  stream.launch(widen_kernel, {dim3(partials.rows, divide_up(partials.width, threads)), threads},
                {partials, adds, sums});
}

}  // namespace kamerton::cuda
