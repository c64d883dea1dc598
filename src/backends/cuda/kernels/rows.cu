// Hadamard, Mix and Spread. In decode each is bound by latency, so a thread loads its constants
// before the previous kernel has ended, and then requests all its inputs at once. A row's
// sums are added in the same order however many rows there are.

#include <algorithm>

#include "backends/cuda/kernels/mixers.cuh"
#include "backends/cuda/kernels/piece.cuh"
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

/// A thread takes one element of the output.
__global__ void __launch_bounds__(threads)
    mix_kernel(const __grid_constant__ Arguments<MixLayer> arguments) {
  constexpr int batch = 4;
  const MixLayer& layer = arguments.layer;
  const int tiles = divide_up(layer.width, threads);
  const std::size_t row = blockIdx.x / tiles;
  const int column = blockIdx.x % tiles * threads + threadIdx.x;
  start_next_kernel();
  await_inputs();
  if (row < arguments.rows && column < layer.width) {
    float sum = 0;
    for (int first = 0; first < layer.streams; first += batch) {
      float2 pairs[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const std::size_t index = (row * layer.streams + first + i) * layer.width + column;
        pairs[i] =
            first + i < layer.streams ? float2{layer.input[index], layer.gates[index]} : float2{};
      }
#pragma unroll
      for (const float2& pair : pairs) {
        sum = fmaf(pair.x, fast_sigmoid(pair.y), sum);
      }
    }
    layer.output[row * layer.width + column] = sum;
  }
  look_ahead(arguments.lookahead);
}

/// Finds one stream's share for row after row, with its first learned weights in shared memory.
class ShareFinder {
 public:
  using Run = Pieces<5>;
  /// A stride of an odd number of 16 bytes spreads neighbouring threads over the banks.
  struct alignas(16) Held {
    Run run;
    float4 padding;
  };

  /// `held` is the thread's own.
  __device__ ShareFinder(const SpreadLayer& layer, int stream, Run& held)
      : layer_(layer), stream_(stream), length_(layer.streams * layer.width), held_(held) {
    if (learned()) {
      held = Run::load(layer.weights + stream * length_, 0, length_);
    }
  }

  /// The whole block must call it.
  __device__ float find(std::size_t row, float (&sums)[warps]) const {
    if (layer_.shares == SpreadLayer::Shares::equal) {
      return 1;
    }
    const float* source = layer_.source + row * length_;
    if (learned()) {
      const float own = Run::load(source, 0, length_).dot(held_) +
                        dot_from(Run::columns, layer_.weights + stream_ * length_, source, length_);
      return 2 * fast_sigmoid(sum_over_block(own, sums));
    }
    const int skipped = stream_ * layer_.width;
    const float own =
        dot_from(0, layer_.weights + row * length_ + skipped, source + skipped, layer_.width);
    const float match = sum_over_block(own, sums) * rsqrtf(static_cast<float>(layer_.width));
    const float root = sqrtf(fmaxf(fabsf(match), MatchedShares::least));
    return fast_sigmoid(match == 0 ? 0 : copysignf(root, match));
  }

 private:
  __device__ static float dot_from(int first, const float* left, const float* right, int length) {
    float sum = 0;
#pragma unroll 1
    for (; first < length; first += Pieces<1>::columns) {
      sum += Pieces<1>::load(left, first, length).dot(Pieces<1>::load(right, first, length));
    }
    return sum;
  }

  __device__ bool learned() const {
    return layer_.shares == SpreadLayer::Shares::learned;
  }

  const SpreadLayer& layer_;
  int stream_;
  int length_;
  const Run& held_;
};

/// How many rows a block of Spread takes.
constexpr int spread_run(int rows) {
  return std::clamp(rows / 64, 1, 8);
}

/// A block takes one stream of a run of rows.
__global__ void __launch_bounds__(threads, 2)
    spread_kernel(const __grid_constant__ Arguments<SpreadLayer> arguments) {
  using Run = Pieces<2>;
  __shared__ float sums[warps];
  __shared__ ShareFinder::Held held[threads];
  const SpreadLayer& layer = arguments.layer;
  const int stream = blockIdx.x % layer.streams;
  const int first_row = blockIdx.x / layer.streams * spread_run(arguments.rows);
  const int end = min(first_row + spread_run(arguments.rows), arguments.rows);
  start_next_kernel();
  if (first_row >= end) {
    await_inputs();
    look_ahead(arguments.lookahead);
    return;
  }
  const ShareFinder shares(layer, stream, held[threadIdx.x].run);
  await_inputs();
  for (std::size_t row = first_row; row < end; ++row) {
    const float* input = layer.input + row * layer.width;
    float* output = layer.output + (row * layer.streams + stream) * layer.width;
    const int kept_width = layer.accumulates ? layer.width : 0;
    float share = 0;
#pragma unroll 1
    for (int first = 0; first < layer.width; first += Run::columns) {
      const Run values = Run::load(input, first, layer.width);
      Run results = Run::load(output, first, kept_width);
      if (first == 0) {
        share = shares.find(row, sums);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        results.pieces[i].add(values.pieces[i], share);
        results.pieces[i].store(output, Run::column(first, i), layer.width);
      }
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

void map_rows(Stream& stream, const HadamardLayer& layer, int rows, const ChainLink& link) {
  constexpr int most_warps = HadamardLayer::largest_block / 8 / warp_size;
  (layer.block <= threads * 8 ? launch_hadamard<warps> : launch_hadamard<most_warps>)(stream, layer,
                                                                                      rows, link);
}

void map_rows(Stream& stream, const MixLayer& layer, int rows, const ChainLink& link) {
  stream.launch(mix_kernel, link.pad({dim3(rows * divide_up(layer.width, threads)), threads}),
                {layer, rows, link.lookahead});
}

void map_rows(Stream& stream, const SpreadLayer& layer, int rows, const ChainLink& link) {
  const LaunchShape shape{dim3(layer.streams * divide_up(rows, spread_run(rows))), threads};
  stream.launch(spread_kernel,
                link.pad(shape, warps * sizeof(float) + threads * sizeof(ShareFinder::Held)),
                {layer, rows, link.lookahead});
}

}  // namespace kamerton::cuda
