// The passes before and after a batched product.

#include <algorithm>

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/operand.cuh"

namespace kamerton::cuda {
namespace {

constexpr int max_threads = 1024;
constexpr int held_pieces = 4;
/// Halves are scaled so that a row's largest is this: an outlier cannot overflow, and values a
/// hundred million times smaller are still normal numbers.
constexpr float largest_half = 16384;

struct PrepareArguments {
  Input input;
  Operand operand;
};

template <OperandLayout Layout>
__device__ void write_piece(const Operand& operand, int width, int token, int index,
                            const Piece& piece, float factor) {
  if constexpr (Layout == OperandLayout::int8) {
    const QuantizedPiece quantized = quantize(piece);
    std::byte* group = Int8Layout::group(operand, index / 32, token / 8);
    const int chunk = Int8Layout::chunk_offset(token % 8, index / 2 % 16);
    at<uint2>(group, chunk + index % 2 * 8) = quantized.bytes;
    if (index % 4 < 2) {
      const int pair = Int8Layout::scale_offset(index / 4 % 8, token % 8 / 2);
      at<float>(group, pair + index % 2 * 8 + token % 2 * 4) =
          (index % 2 == 0 ? quantized.scale : quantized.sum) * factor;
    }
  } else if constexpr (Layout == OperandLayout::swizzled) {
    // Of 16 columns, the even lane stores the even pairs and the odd lane the odd ones.
    const uint4 own = piece.to_halves(factor);
    const bool odd = index % 2 != 0;
    const uint32_t first = __shfl_xor_sync(all_lanes, odd ? own.x : own.y, 1);
    const uint32_t second = __shfl_xor_sync(all_lanes, odd ? own.z : own.w, 1);
    at<uint4>(SwizzledLayout::token(operand, index / 8, token), (index % 8 ^ token % 8) * 16) =
        odd ? uint4{first, second, own.y, own.w} : uint4{own.x, own.z, first, second};
  } else if (index * 8 < width) {
    std::byte* row = operand.data + static_cast<std::size_t>(token) * padded_width(width) * 2;
    at<uint4>(row, index * 16) = piece.to_halves(factor);
  }
}

/// A block converts one token. It holds the row in registers between finding its statistics and
/// writing it, so the floats are read once; only columns beyond 32,768 are read again.
template <OperandLayout Layout>
__global__ void __launch_bounds__(max_threads) prepare_rows(const PrepareArguments arguments) {
  __shared__ float2 statistics[max_threads / warp_size];
  const Input& input = arguments.input;
  const int token = blockIdx.x;
  const float* row = input.rows + static_cast<std::size_t>(token) * input.width;
  const int pieces = round_up(input.width, tile_columns) / 8;
  const int first_unheld = threadIdx.x + held_pieces * blockDim.x;

  float squares = 0;
  float largest = 0;
  const auto weigh = [&](Piece piece, int index) {
    squares += piece.sum_of_squares();
    if (input.norm_weight != nullptr) {
      piece.multiply(Piece::load(input.norm_weight, index * 8, input.width));
    }
    largest = fmaxf(largest, piece.largest_magnitude());
    return piece;
  };

  start_next_kernel();
  await_inputs();
  Piece held[held_pieces];
#pragma unroll
  for (int i = 0; i < held_pieces; ++i) {
    held[i] = Piece::load(row, (threadIdx.x + i * blockDim.x) * 8, input.width);
  }
#pragma unroll
  for (int i = 0; i < held_pieces; ++i) {
    held[i] = weigh(held[i], threadIdx.x + i * blockDim.x);
  }
  for (int index = first_unheld; index < pieces; index += blockDim.x) {
    weigh(Piece::load(row, index * 8, input.width), index);
  }

  const float2 own = {lanes_sum(squares), lanes_max(largest)};
  if (lane_index() == 0) {
    statistics[warp_index()] = own;
  }
  __syncthreads();
  const float2 other = lane_index() * warp_size < blockDim.x ? statistics[lane_index()] : float2{};
  float factor = rms_factor(input, lanes_sum(other.x));
  if constexpr (Layout != OperandLayout::int8) {
    const float scale = fmaxf(lanes_max(other.y), 1e-30F) * (1 / largest_half);
    if (threadIdx.x == 0) {
      arguments.operand.token_scales[token] = scale * factor;
    }
    factor = 1 / scale;
  }

#pragma unroll
  for (int i = 0; i < held_pieces; ++i) {
    const int index = threadIdx.x + i * blockDim.x;
    if (index < pieces) {
      write_piece<Layout>(arguments.operand, input.width, token, index, held[i], factor);
    }
  }
  for (int index = first_unheld; index < pieces; index += blockDim.x) {
    const Piece piece = weigh(Piece::load(row, index * 8, input.width), index);
    write_piece<Layout>(arguments.operand, input.width, token, index, piece, factor);
  }
}

struct FinishArguments {
  RawProducts raw;
  const float* token_scales;
  int outputs;
  Product product;
};

constexpr int finish_threads = 256;

__global__ void finish_rows(const __grid_constant__ FinishArguments arguments) {
  const Product& product = arguments.product;
  const std::size_t token = blockIdx.x;
  int row = blockIdx.y * finish_threads + threadIdx.x;
  start_next_kernel();
  await_inputs();
  if (row >= arguments.outputs) {
    return;
  }
  const float* raw = arguments.raw.values + token * arguments.raw.stride + row;
  const Part* part = product.parts.data();
  for (; row >= part->matrix.rows; ++part) {
    row -= part->matrix.rows;
  }
  const float scale = arguments.token_scales != nullptr ? arguments.token_scales[token] : 1;
  float value = *raw * scale + bias_of(*part, row);
  float& output = product.output[token * product.output_width + part->first_output + row];
  if (product.gated()) {
    const float up = raw[part->matrix.rows] * scale + bias_of(product.parts[1], row);
    value = apply(product.nonlinearity, value) * up;
  } else if (product.epilogue == Epilogue::add) {
    value += output;
  }
  output = value;
}

}  // namespace

void prepare_operand(Stream& stream, const Input& input, OperandLayout layout,
                     const Operand& operand) {
  // A few tokens leave the device idle, so each is spread over more threads.
  const int pieces_per_thread = operand.tokens <= 64 ? 1 : held_pieces;
  const int warps = divide_up(input.width, tile_columns * pieces_per_thread);
  const auto kernel = layout == OperandLayout::int8       ? prepare_rows<OperandLayout::int8>
                      : layout == OperandLayout::swizzled ? prepare_rows<OperandLayout::swizzled>
                                                          : prepare_rows<OperandLayout::plain>;
  const int threads = std::min(warps * warp_size, operand.tokens <= 64 ? 512 : max_threads);
  stream.launch(kernel, {dim3(operand.tokens), threads}, {input, operand});
}

void finish_products(Stream& stream, RawProducts raw, const float* token_scales, int tokens,
                     const Product& product) {
  const int outputs = product.gated() ? product.rows() / 2 : product.rows();
  stream.launch(finish_rows, {dim3(tokens, divide_up(outputs, finish_threads)), finish_threads},
                {raw, token_scales, outputs, product});
}

}  // namespace kamerton::cuda
