// Float matrices times a few tokens, in float arithmetic.
//
// A warp streams two rows with 16-byte loads, so each piece of the input, which comes from L1, is
// used twice. The two are neighbours, or in a gate the same row of each matrix. A block takes one
// token or four, and the next takes the same rows for the tokens after, so it finds them in L2.

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/operand.cuh"
#include "backends/cuda/kernels/tile.cuh"

namespace kamerton::cuda {
namespace {

constexpr int warps = 4;
constexpr int group_tokens = 4;

struct Arguments {
  Input input;
  Product product;
  int tokens;
};

constexpr int row_pairs(const Product& product, int part) {
  const int rows = product.parts[part].matrix.rows;
  return !product.gated() ? divide_up(rows, 2) : part == 0 ? rows : 0;
}

template <typename Block, int Tokens>
__global__ void __launch_bounds__(warps* warp_size)
    multiply_floats_kernel(const __grid_constant__ Arguments arguments) {
  const Input& input = arguments.input;
  const Product& product = arguments.product;
  const int groups = divide_up(arguments.tokens, Tokens);
  const int token = blockIdx.x % groups * Tokens;
  start_next_kernel();
  int expert = 0;
  std::size_t source = token;
  if (product.experts != nullptr) {
    await_inputs();
    expert = product.experts[token];
    source = input.sources != nullptr ? input.sources[token] : token;
  }
  if (expert < 0) {
    return;
  }

  int pair = blockIdx.x / groups * warps + warp_index();
  int part_index = 0;
  while (pair >= row_pairs(product, part_index)) {
    pair -= row_pairs(product, part_index);
    if (++part_index == product.part_count) {
      return;
    }
  }
  const Part* parts[2] = {&product.parts[part_index],
                          &product.parts[product.gated() ? 1 : part_index]};
  const int first_row = product.gated() ? pair : 2 * pair;
  const int rows[2] = {first_row,
                       product.gated() ? pair : min(first_row + 1, parts[0]->matrix.rows - 1)};
  const int width = padded_width(input.width);
  const Block* weights[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    weights[i] =
        reinterpret_cast<const Block*>(parts[i]->matrix.data + expert * parts[i]->expert_bytes) +
        static_cast<std::size_t>(rows[i]) * width;
    prefetch_to_l2(reinterpret_cast<const std::byte*>(weights[i]),
                   min(width * static_cast<int>(sizeof(Block)), 4096));
  }

  await_inputs();
  const int tokens = min(Tokens, arguments.tokens - token);
  float sums[Tokens][2] = {};
  float squares[Tokens] = {};
#pragma unroll(Tokens == 1 ? 4 : 2)
  for (int column = lane_index() * 8; column < width; column += warp_size * 8) {
    float values[2][8];
    load_floats(weights[0] + column, values[0]);
    load_floats(weights[1] + column, values[1]);
#pragma unroll
    for (int own = 0; own < Tokens; ++own) {
      Piece piece = Piece::load(input.rows + (source + min(own, tokens - 1)) * input.width, column,
                                input.width);
      if (input.norm_weight != nullptr) {
        squares[own] += piece.sum_of_squares();
        piece.multiply(Piece::load(input.norm_weight, column, input.width));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[own][0] = fmaf(values[0][i], piece.values[i], sums[own][0]);
        sums[own][1] = fmaf(values[1][i], piece.values[i], sums[own][1]);
      }
    }
  }

#pragma unroll
  for (int own = 0; own < Tokens; ++own) {
    const float factor = rms_factor(input, lanes_sum(squares[own]));
    const float first = fmaf(lanes_sum(sums[own][0]), factor, bias_of(*parts[0], rows[0], expert));
    const float second = fmaf(lanes_sum(sums[own][1]), factor, bias_of(*parts[1], rows[1], expert));
    if (own < tokens && lane_index() <= rows[1] - rows[0]) {
      float& output = product.output[static_cast<std::size_t>(token + own) * product.output_width +
                                     parts[0]->first_output + first_row + lane_index()];
      const float value = product.gated()     ? join(product.gating, first, second)
                          : lane_index() == 0 ? first
                                              : second;
      output = product.epilogue == Epilogue::add ? __fadd_rn(output, value)
               : product.activates()             ? squared_relu(value)
                                                 : value;
    }
  }
}

}  // namespace

void multiply_floats(Stream& stream, const Input& input, int tokens, const Product& product) {
  int pairs = 0;
  for (int part = 0; part < product.part_count; ++part) {
    pairs += row_pairs(product, part);
  }
  const bool grouped = tokens > 2 && product.experts == nullptr;
  const int groups = grouped ? divide_up(tokens, group_tokens) : tokens;
  const LaunchShape shape{dim3(divide_up(pairs, warps) * groups), warps * warp_size};
  quant::FloatFormats::visit(product.parts[0].matrix.format,
                             [&]<typename Block>(std::type_identity<Block>) {
                               stream.launch(grouped ? multiply_floats_kernel<Block, group_tokens>
                                                     : multiply_floats_kernel<Block, 1>,
                                             shape, {input, product, tokens});
                             });
}

}  // namespace kamerton::cuda
