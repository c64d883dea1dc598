// Hadamard, Mix and Spread. In decode each is bound by latency, so a thread loads its constants
// before the previous kernel has ended, and then requests all its inputs at once. A row's
// sums are added in the same order however many rows there are.
//
// A Spread op's shares are sums over whole rows, which one block would be slow to read. The kernel
// for Mix adds them up in parts, on many multiprocessors, and usually as it mixes the same rows.

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/norm.cuh"
#include "backends/cuda/kernels/rows.h"

namespace kamerton::cuda {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warp_size;

template <typename Layer>
struct Arguments {
  Layer layer;
  int rows;
  Lookahead lookahead;
};

/// A thread's pieces of the `columns` of a row that a block of `Threads` takes at once.
template <int Count, int Threads = threads>
struct Pieces {
  static constexpr int columns = Count * Threads * 8;

  __device__ static int column(int first, int index) {
    return first + (index * Threads + threadIdx.x) * 8;
  }

  __device__ static Pieces load(const float* row, int first, int width) {
    Pieces own;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      own.pieces[i] = Piece::load(row, column(first, i), width);
    }
    return own;
  }

  __device__ float dot(const Pieces& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      sum += pieces[i].dot(other.pieces[i]);
    }
    return sum;
  }

  __device__ void add(const Pieces& other, float factor) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        // Written out, so that it rounds alike with and without a norm after it.
        pieces[i].values[j] = fmaf(other.pieces[i].values[j], factor, pieces[i].values[j]);
      }
    }
  }

  __device__ void store(float* row, int first, int width) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      pieces[i].store(row, column(first, i), width);
    }
  }

  Piece pieces[Count];
};

/// A Walsh-Hadamard transform over the pieces of neighbouring threads. Its first three stages stay
/// in a thread, the next five are shuffles, and the rest are one sum over the warps.
template <int Warps>
__device__ void transform(Piece& piece, int block) {
  __shared__ float exchange[8][Warps * warp_size];
  float(&values)[8] = piece.values;
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if ((i & distance) == 0 && distance < block) {
        const float low = values[i];
        values[i] = low + values[i + distance];
        values[i + distance] = low - values[i + distance];
      }
    }
  }
  for (int distance = 1; distance < min(warp_size, block / 8); distance *= 2) {
    const bool upper = (lane_index() & distance) != 0;
#pragma unroll
    for (float& value : values) {
      value = __shfl_xor_sync(all_lanes, value, distance) + (upper ? -value : value);
    }
  }
  const int block_warps = block / (8 * warp_size);
  if (block_warps <= 1) {
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    exchange[i][threadIdx.x] = values[i];
    values[i] = 0;
  }
  __syncthreads();
  const int own = warp_index() & (block_warps - 1);
  for (int other = 0; other < block_warps; ++other) {
    const float sign = __popc(own & other) % 2 == 0 ? 1 : -1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = fmaf(exchange[i][threadIdx.x + (other - own) * warp_size], sign, values[i]);
    }
  }
}

/// A block takes a piece of a row for each thread. The transform is linear, so the norm's factor
/// can come last.
template <int Warps>
__global__ void __launch_bounds__(Warps* warp_size)
    hadamard_kernel(const __grid_constant__ Arguments<HadamardLayer> arguments) {
  using Tile = Pieces<1, Warps * warp_size>;
  using Run = Pieces<Warps == warps ? 3 : 1, Warps * warp_size>;
  __shared__ float sums[Warps];
  const HadamardLayer& layer = arguments.layer;
  const int width = layer.width;
  const int tiles = divide_up(width, Tile::columns);
  const std::size_t row = blockIdx.x / tiles;
  const int column = Tile::column(blockIdx.x % tiles * Tile::columns, 0);
  start_next_kernel();
  const Piece before = Piece::load(layer.before, column, width);
  const Piece after = Piece::load(layer.after, column, width);
  int sources[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sources[i] = layer.sources != nullptr && column + i < width ? layer.sources[column + i] : 0;
  }
  await_inputs();
  if (row < arguments.rows) {
    const float* input = layer.input + row * width;
    Piece piece;
    if (layer.sources == nullptr) {
      piece = Piece::load(input, column, width);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        piece.values[i] = input[sources[i]];
      }
    }
    float factor = 1;
    if (layer.normalized) {
      float squares = 0;
      for (int first = 0; first < width; first += Run::columns) {
        const Run run = Run::load(input, first, width);
        squares += run.dot(run);
      }
      factor = rsqrtf(sum_over_block(squares, sums) / static_cast<float>(width) + layer.epsilon);
    }
    piece.multiply(before);
    transform<Warps>(piece, layer.block);
    piece.multiply(after);
    piece.scale(factor);
    piece.store(layer.output + row * width, column, width);
  }
  look_ahead(arguments.lookahead);
}

/// How many rows a block of Mix takes, so that learned weights are not read again for each.
constexpr int mix_run(int rows) {
  return std::clamp(rows / 128, 1, 8);
}

/// One column of each stream. Streams that there are not read as zero.
template <int Streams>
__device__ std::array<float, Streams> load_column(const MixLayer& layer, const float* rows,
                                                  std::size_t row, int column) {
  std::array<float, Streams> values;
#pragma unroll
  for (int i = 0; i < Streams; ++i) {
    const bool exists = rows != nullptr && i < layer.streams && column < layer.width;
    values[i] = exists ? rows[(row * layer.streams + i) * layer.width + column] : 0;
  }
  return values;
}

/// A thread takes one column of every stream.
template <int Streams>
__global__ void __launch_bounds__(threads)
    mix_kernel(const __grid_constant__ Arguments<MixLayer> arguments) {
  const MixLayer& layer = arguments.layer;
  const int tiles = divide_up(layer.width, threads);
  const int first_row = blockIdx.x / tiles * mix_run(arguments.rows);
  const int end = min(first_row + mix_run(arguments.rows), arguments.rows);
  const int column = blockIdx.x % tiles * threads + threadIdx.x;
  start_next_kernel();
  std::array<float, Streams> weights[Streams];
#pragma unroll
  for (int i = 0; i < Streams; ++i) {
    const bool needed = i < layer.streams && first_row < end;
    weights[i] = load_column<Streams>(layer, needed ? layer.weights : nullptr, i, column);
  }
  await_inputs();
  for (std::size_t row = first_row; row < end; ++row) {
    const auto inputs = load_column<Streams>(layer, layer.input, row, column);
    const auto gates = load_column<Streams>(layer, layer.gates, row, column);
    float sum = 0;
    float terms[Streams] = {};
#pragma unroll
    for (int i = 0; i < Streams; ++i) {
      sum = fmaf(inputs[i], fast_sigmoid(gates[i]), sum);
#pragma unroll
      for (int j = 0; j < Streams; ++j) {
        terms[i] = fmaf(weights[i][j], inputs[j], terms[i]);
      }
      terms[i] = layer.weights != nullptr ? terms[i] : __fmul_rn(inputs[i], gates[i]);
    }
    if (layer.output != nullptr && column < layer.width) {
      layer.output[row * layer.width + column] = sum;
    }
    if (layer.parts != nullptr) {
      const int stream = lane_index() / (warp_size / Streams);
      const int parts = MixLayer::parts_of(layer.width);
      const int part = column / MixLayer::part_columns;
      store_if(stream < layer.streams && part < parts,
               layer.parts + (row * layer.streams + stream) * parts + part,
               lanes_sum_each<MixLayer::part_columns>(terms));
    }
  }
  look_ahead(arguments.lookahead);
}

/// Of the stream that the block takes. Each warp finds it for itself.
__device__ float find_share(const SpreadLayer& layer) {
  if (layer.shares == SpreadLayer::Shares::equal) {
    return 1;
  }
  constexpr int batch = 4;
  const int count = MixLayer::parts_of(layer.width);
  const float* parts = layer.parts + std::size_t{blockIdx.x} * count;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += batch * warp_size) {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int part = first + i * warp_size + lane_index();
      sum += part < count ? parts[part] : 0;
    }
  }
  sum = lanes_sum(sum);
  if (layer.shares == SpreadLayer::Shares::learned) {
    return 2 * fast_sigmoid(sum);
  }
  const float match = sum * rsqrtf(static_cast<float>(layer.width));
  const float root = sqrtf(fmaxf(fabsf(match), MatchedShares::least));
  return fast_sigmoid(match == 0 ? 0 : copysignf(root, match));
}

using StreamRun = Pieces<held_norm_pieces>;
static_assert(warps == usual_norm_warps);

/// Writes the block's stream from column `first` on, and returns the thread's part of that.
__device__ StreamRun spread_run(const SpreadLayer& layer, int first) {
  const std::size_t row = blockIdx.x / layer.streams;
  float* output = layer.output + std::size_t{blockIdx.x} * layer.width;
  const auto values = StreamRun::load(layer.input + row * layer.width, first, layer.width);
  auto results = StreamRun::load(output, first, layer.accumulates ? layer.width : 0);
  results.add(values, find_share(layer));
  results.store(output, first, layer.width);
  return results;
}

/// A block takes one stream of one row.
__global__ void __launch_bounds__(threads, 3)
    spread_kernel(const __grid_constant__ Arguments<SpreadLayer> arguments) {
  __shared__ float sums[warps];
  const SpreadLayer& layer = arguments.layer;
  const bool has_row = blockIdx.x / layer.streams < arguments.rows;
  start_next_kernel();
  if (has_row && layer.norm.width > 0) {
    Normalizer<> normalizer(layer.norm, blockIdx.x);
    await_inputs();
    normalizer.take_input(spread_run(layer, 0).pieces);
    normalizer.store_output(sums);
  } else {
    await_inputs();
#pragma unroll 1
    for (int first = 0; has_row && first < layer.width; first += StreamRun::columns) {
      spread_run(layer, first);
    }
  }
  look_ahead(arguments.lookahead);
}

template <int Warps>
void launch_hadamard(Stream& stream, const HadamardLayer& layer, int rows, const ChainLink& link) {
  constexpr int columns = Warps * warp_size * 8;
  const LaunchShape shape{dim3(rows * divide_up(layer.width, columns)), Warps * warp_size};
  stream.launch(hadamard_kernel<Warps>, link.pad(shape, (columns + Warps) * sizeof(float)),
                {layer, rows, link.lookahead});
}

}  // namespace

void transform_rows(Stream& stream, const HadamardLayer& layer, int rows, const ChainLink& link) {
  constexpr int most_warps = HadamardLayer::largest_block / 8 / warp_size;
  (layer.block <= threads * 8 ? launch_hadamard<warps> : launch_hadamard<most_warps>)(stream, layer,
                                                                                      rows, link);
}

void mix_rows(Stream& stream, const MixLayer& layer, int rows, const ChainLink& link) {
  constexpr int usual_streams = 4;
  const int blocks = divide_up(rows, mix_run(rows)) * divide_up(layer.width, threads);
  stream.launch(layer.streams <= usual_streams ? mix_kernel<usual_streams>
                                               : mix_kernel<MixLayer::most_streams>,
                link.pad({dim3(blocks), threads}), {layer, rows, link.lookahead});
}

void spread_rows(Stream& stream, const SpreadLayer& layer, int rows, const ChainLink& link) {
  stream.launch(spread_kernel,
                link.pad({dim3(rows * layer.streams), threads}, warps * sizeof(float)),
                {layer, rows, link.lookahead});
}

}  // namespace kamerton::cuda
