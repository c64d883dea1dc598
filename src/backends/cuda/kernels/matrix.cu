// Kernels that turn a matrix from one layout into another.

#include "backends/cuda/kernels/coded_tile.cuh"

namespace kamerton::cuda {
namespace {

constexpr int threads = 128;

struct RepackArguments {
  Matrix matrix;
  RowRange rows;
  const std::byte* file_rows;
  float scale;
};

/// A thread unpacks one block of the file. Neighbouring threads take neighbouring rows, so their
/// stores fill whole planes.
template <typename Block>
__global__ void repack_tiles(const RepackArguments arguments) {
  const auto& [matrix, rows, file_rows, scale] = arguments;
  constexpr int blocks_per_tile = tile_columns / Block::block_weights;
  const int row_in_tile = threadIdx.x % tile_rows;
  const int row = blockIdx.x * tile_rows + row_in_tile;
  const int index = (blockIdx.y * threads + threadIdx.x) / tile_rows;
  const int blocks_per_row = matrix.columns / Block::block_weights;
  if (index >= matrix.column_tiles() * blocks_per_tile) {
    return;
  }
  Block block{};  // In every format, all zeros are weights of zero.
  if (row < rows.count && index < blocks_per_row) {
    block = reinterpret_cast<const Block*>(file_rows)[row * blocks_per_row + index];
  }
  std::byte* tile = matrix.tile((rows.first + row) / tile_rows, index / blocks_per_tile);
  Tile<Block>::store(tile, row_in_tile, index % blocks_per_tile, block);
  if constexpr (quant::ScaledFormat<Block>) {
    if (row_in_tile == 0 && index % blocks_per_tile == 0) {
      at<float>(tile, Tile<Block>::scale_offset) = scale;
    }
  }
}

template <typename Block>
__global__ void pad_rows(const RepackArguments arguments) {
  const auto& [matrix, rows, file_rows, scale] = arguments;
  const int width = padded_width(matrix.columns);
  const Block* from = reinterpret_cast<const Block*>(file_rows) + blockIdx.x * matrix.columns;
  Block* to = reinterpret_cast<Block*>(matrix.data) + std::size_t{rows.first + blockIdx.x} * width;
  for (int column = threadIdx.x; column < width; column += threads) {
    to[column] = column < matrix.columns ? from[column] : Block{};
  }
}

/// How many threads `decode_row` spreads a row over.
constexpr int decode_threads(const Matrix& matrix) {
  return matrix.quantized() ? matrix.column_tiles() * 16 : padded_width(matrix.columns) / 8;
}

/// Calls `emit(column, weights)` with this thread's share of a row, four weights at a time.
template <typename Emit>
__device__ void decode_row(const Matrix& matrix, int row, int thread, const Emit& emit) {
  if (thread >= decode_threads(matrix)) {
    return;
  }
  with_format(quant::FloatFormats{}, matrix.format, [&]<typename Block>(Block) {
    const std::size_t first = static_cast<std::size_t>(row) * padded_width(matrix.columns);
    float values[8];
    load_floats(reinterpret_cast<const Block*>(matrix.data) + first + thread * 8, values);
    emit(thread * 8, float4{values[0], values[1], values[2], values[3]});
    emit(thread * 8 + 4, float4{values[4], values[5], values[6], values[7]});
  });
  constexpr auto tiled_formats = quant::QuantizedFormats{} + quant::CodedFormats{};
  with_format(tiled_formats, matrix.format, [&]<typename Block>(Block) {
    const Quad<Block> quad(matrix.tile(row / tile_rows, thread / 16), row % tile_rows,
                           thread / 8 % 2);
    const int word = thread % 4;
    const bool second_half = thread / 4 % 2 != 0;
#pragma unroll
    for (int block = 0; block < quad_blocks; ++block) {
      const int column = thread / 8 * 128 + block * 32 + thread % 8 * 4;
      const uint32_t bytes =
          second_half ? quad.values(block, 1, word) : quad.values(block, 0, word);
      const float step =
          second_half ? quad.step(quad.group_of(block, 1)) : quad.step(quad.group_of(block, 0));
      const float offset =
          second_half ? quad.offset(quad.group_of(block, 1)) : quad.offset(quad.group_of(block, 0));
      const auto weight = [&](int index) {
        using Byte = std::conditional_t<Tile<Block>::is_signed, std::int8_t, std::uint8_t>;
        const auto value = static_cast<float>(static_cast<Byte>(bytes >> (8 * index)));
        return step * (value * Tile<Block>::unit) + offset;
      };
      if (column < matrix.columns) {
        emit(column, float4{weight(0), weight(1), weight(2), weight(3)});
      }
    }
  });
}

struct ExpandArguments {
  Matrix matrix;
  int first_row;
  std::byte* halves;
};

__global__ void expand_rows(const ExpandArguments arguments) {
  const Matrix& matrix = arguments.matrix;
  std::byte* row = arguments.halves + std::size_t{blockIdx.x} * padded_width(matrix.columns) * 2;
  await_inputs();
  decode_row(matrix, arguments.first_row + blockIdx.x, blockIdx.y * threads + threadIdx.x,
             [&](int column, float4 weights) {
               at<uint2>(row, column * 2) = {pack_halves(weights.x, weights.y),
                                             pack_halves(weights.z, weights.w)};
             });
}

struct EmbedArguments {
  Lookup lookup;
  const std::int32_t* indices;
};

__global__ void embed_rows(const EmbedArguments arguments) {
  const Lookup& lookup = arguments.lookup;
  float* row = lookup.output + std::size_t{blockIdx.x} * lookup.table.columns;
  start_next_kernel();
  await_inputs();
  decode_row(lookup.table, arguments.indices[blockIdx.x], blockIdx.y * threads + threadIdx.x,
             [&](int first, float4 weights) {
               const float values[4] = {weights.x, weights.y, weights.z, weights.w};
#pragma unroll
               for (int column = first, i = 0; i < 4; ++column, ++i) {
                 if (column < lookup.table.columns) {
                   row[column] = values[i] * lookup.scale + (lookup.accumulates ? row[column] : 0) +
                                 (lookup.bias != nullptr ? lookup.bias[column] : 0);
                 }
               }
             });
}

LaunchShape decode_shape(const Matrix& matrix, int rows) {
  return {dim3(rows, divide_up(decode_threads(matrix), threads)), threads};
}

}  // namespace

void repack(Stream& stream, const Matrix& matrix, RowRange rows, const std::byte* file_rows,
            float scale) {
  const RepackArguments arguments{matrix, rows, file_rows, scale};
  stream.fence();
  quant::AllFormats::visit(matrix.format, [&]<typename Block>(std::type_identity<Block>) {
    if constexpr (Block::quantized) {
      const int blocks = matrix.column_tiles() * tile_columns / Block::block_weights;
      const dim3 grid(divide_up(rows.count, tile_rows), divide_up(blocks * tile_rows, threads));
      stream.launch(repack_tiles<Block>, {grid, threads}, arguments);
    } else {
      stream.launch(pad_rows<Block>, {dim3(rows.count), threads}, arguments);
    }
  });
}

void expand_to_halves(Stream& stream, const Matrix& matrix, RowRange rows, std::byte* halves) {
  stream.launch(expand_rows, decode_shape(matrix, rows.count), {matrix, rows.first, halves});
}

void embed(Stream& stream, const Lookup& lookup, const std::int32_t* indices, int count) {
  stream.launch(embed_rows, decode_shape(lookup.table, count), {lookup, indices});
}

}  // namespace kamerton::cuda
