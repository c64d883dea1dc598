// The passes before and after a batched product.

#include <algorithm>

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/operand.cuh"

namespace kamerton::cuda {
namespace {

constexpr int max_threads = 1024;
constexpr int held_pieces = 4;

__device__ float4 operator+(const float4& left, const float4& right) {
  return {left.x + right.x, left.y + right.y, left.z + right.z, left.w + right.w};
}

struct PrepareArguments {
  Input input;
  RawProducts addends;
  Operand operand;
};

template <OperandLayout Layout>
__device__ void write_piece(const Operand& operand, int width, int token, int index,
                            const Piece& piece, float factor) {
  if constexpr (Layout == OperandLayout::int8) {
    const QuantizedPiece quantized = quantize(piece);
    std::byte* group = Int8Layout::group(operand, index / 32, token / 8);
    std::byte* quad = group + index / 16 % 2 * Int8Layout::quad_bytes;
    const int block = index / 4 % 8;
    at<uint2>(quad, Int8Layout::chunk_offset(token % 8, index / 2 % 8) + index % 2 * 8) =
        quantized.bytes;
    if (index % 4 == 0) {
      at<float>(quad, Int8Layout::scale_offset(block % 4, token % 8)) = quantized.scale * factor;
      at<__half>(group, Int8Layout::sums + (token % 8 * 8 + block) * 2) =
          __float2half_rn(quantized.sum * factor);
    }
  } else if constexpr (Layout == OperandLayout::swizzled) {
    // Of 16 columns, the even lane stores the even ones and the odd lane the odd ones.
    const float(&x)[8] = piece.values;
    const uint4 own = Piece{{x[0], x[2], x[1], x[3], x[4], x[6], x[5], x[7]}}.to_halves(factor);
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

/// The sum over a product's splits of the value at `first`. Batches of loads overlap.
template <typename Value>
__device__ Value sum_splits(const Value* first, const RawProducts& raw) {
  constexpr int batch = 8;
  const std::size_t stride = std::size_t{gridDim.x} * raw.stride * sizeof(float) / sizeof(Value);
  Value sum{};
  for (int split = 0; split < raw.splits; split += batch) {
    Value shares[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      shares[i] = split + i < raw.splits ? first[(split + i) * stride] : Value{};
    }
#pragma unroll
    for (const Value& share : shares) {
      sum = sum + share;
    }
  }
  return sum;
}

/// The whole block calls it, for a width that is a multiple of four.
__device__ void add_splits(float* row, int width, const RawProducts& addends) {
  auto* vectors = reinterpret_cast<float4*>(row);
  const auto* first = reinterpret_cast<const float4*>(addends.values + blockIdx.x * addends.stride);
  for (int index = threadIdx.x; index < width / 4; index += blockDim.x) {
    const float4 earlier = vectors[index];
    vectors[index] = earlier + sum_splits(first + index, addends);
  }
  __syncthreads();
}

/// A block converts one token. It holds the row in registers between finding its statistics and
/// writing it, so the floats are read once; only columns beyond 32,768 are read again.
template <OperandLayout Layout>
__global__ void __launch_bounds__(max_threads) prepare_rows(const PrepareArguments arguments) {
  __shared__ float2 statistics[max_threads / warp_size];
  const Input& input = arguments.input;
  const int token = blockIdx.x;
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
  const int source = input.sources != nullptr ? input.sources[token] : token;
  if (source < 0) {
    return;
  }
  float* row = input.rows + static_cast<std::size_t>(source) * input.width;
  if (arguments.addends.values != nullptr) {
    add_splits(row, input.width, arguments.addends);
  }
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
  statistics[warp_index()] = own;
  __syncthreads();
  const float2 other = lane_index() * warp_size < blockDim.x ? statistics[lane_index()] : float2{};
  const float norm_factor = rms_factor(input, lanes_sum(other.x));
  const float scale = fmaxf(lanes_max(other.y), 1e-30F) *
                      (Layout == OperandLayout::int8 ? 1 / Int8Layout::largest
                                                     : arguments.operand.scale_per_largest);
  if (threadIdx.x == 0) {
    arguments.operand.token_scales[token] = scale * norm_factor;
  }
  const float factor = 1 / scale;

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
  const int expert = expert_of(product, token);
  if (row >= arguments.outputs || expert < 0) {
    return;
  }
  const float* raw = arguments.raw.values + token * arguments.raw.stride + row;
  const Part* part = product.parts.data();
  for (; row >= part->matrix.rows; ++part) {
    row -= part->matrix.rows;
  }
  const float scale = arguments.token_scales != nullptr ? arguments.token_scales[token] : 1;
  const auto finish = [&](const float* first, const Part& owner) {
    return sum_splits(first, arguments.raw) * scale + bias_of(owner, row, expert);
  };
  float& output = product.output[token * product.output_width + part->first_output + row];
  const float earlier = product.epilogue == Epilogue::add ? output : 0;
  const float value = finish(raw, *part);
  if (product.nonlinear()) {
    const float factor = product.gated() ? finish(raw + part->matrix.rows, product.parts[1])
                         : product.factors != nullptr
                             ? product.factors[token * product.factor_pitch + row]
                             : 1;
    output = activate(product, value, factor);
  } else {
    output = earlier + value;
  }
}

}  // namespace

void prepare_operand(Stream& stream, const Input& input, RawProducts addends, OperandLayout layout,
                     const Operand& operand) {
  // A few tokens leave the device idle, so each is spread over more threads.
  const int columns_per_thread = operand.tokens > 64         ? 8 * held_pieces
                                 : addends.values != nullptr ? 4
                                                             : 8;
  const int warps = divide_up(input.width, warp_size * columns_per_thread);
  const auto kernel = layout == OperandLayout::int8       ? prepare_rows<OperandLayout::int8>
                      : layout == OperandLayout::swizzled ? prepare_rows<OperandLayout::swizzled>
                                                          : prepare_rows<OperandLayout::plain>;
  const int threads = std::min(warps * warp_size, max_threads);
  stream.launch(kernel, {dim3(operand.tokens), threads}, {input, addends, operand});
}

void finish_products(Stream& stream, RawProducts raw, const float* token_scales, int tokens,
                     const Product& product) {
  const int outputs = product.gated() ? product.rows() / 2 : product.rows();
  stream.launch(finish_rows, {dim3(tokens, divide_up(outputs, finish_threads)), finish_threads},
                {raw, token_scales, outputs, product});
}

}  // namespace kamerton::cuda
