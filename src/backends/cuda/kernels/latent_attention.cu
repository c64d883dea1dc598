// Latent attention on the tensor cores of every card.
//
// All heads read the same entries, as keys and as values, so a block's rows are (token, head)
// pairs, and a chunk of 16 entries is loaded once for both products. The rows are too wide for one
// warp's registers. So a crew of four warps shares them, and each takes 16 columns of every 64: of
// the queries, which never enter shared memory, and of the sums. They add up their scores there.
//
// A sequence with one row has its keys split among blocks, by its position alone, and another
// kernel merges their means in a fixed order.

#include "backends/cuda/kernels/latent_tile.cuh"

namespace kamerton::cuda {
namespace {

constexpr int crew_warps = 4;
constexpr int chunk_keys = 16;
constexpr int chunk_bytes = chunk_keys * latent_row_bytes;
constexpr int chunk_slice_bytes = chunk_keys * 128;
constexpr int key_slices = latent_width / 64;
constexpr int value_slices = latent_values / 64;
/// Fewer are not worth another block.
constexpr int least_split_keys = 2 * chunk_keys;

template <int Fragments, int Crews, int Stages>
struct Config {
  static constexpr int fragments = Fragments;  ///< Of 16 rows, for each crew.
  static constexpr int stages = Stages;
  static constexpr int rows = Crews * Fragments * 16;
  static constexpr int threads = Crews * crew_warps * warp_size;
  static constexpr int shared_bytes = Stages * chunk_bytes + threads * Fragments * 32;
  static_assert(shared_bytes <= least_block_shared_bytes);
};

using SingleRows = Config<1, 1, 3>;
using Prompts = Config<2, 2, 2>;
static_assert(SingleRows::rows == LatentSplit::block_heads);

/// How many of `keys` each of up to `splits` blocks takes.
__device__ int split_share(int keys, int splits) {
  return max(least_split_keys, round_up(divide_up(keys, splits), chunk_keys));
}

/// A thread's share in bringing chunks into shared memory as swizzled halves. Quantised ones are on
/// their way to registers between `request` and `deliver`.
template <int Threads, bool Quantized>
class ChunkLoader {
 public:
  __device__ ChunkLoader(const Cache& cache, const PageId* pages, int end)
      : cache_(cache), pages_(pages), end_(end) {}

  __device__ void request(std::byte* buffer, int first_key) {
    if (first_key < end_) {
      // Slots past the end may hold NaN, so their threads read the last real entry instead.
      const int token = min(first_key + own_token(), end_ - 1) % page_tokens;
      const PageId page = pages_[first_key / page_tokens];
      for_own_pieces([&](int turn, int piece) {
        if constexpr (Quantized) {
          held_[turn] = Sheet<latent_width, true>(cache_, page, 0).load(token, piece);
        } else {
          copy_16_bytes(buffer + place(piece),
                        cache_.sheet(page) + swizzled_index(token, piece) * 16);
        }
      });
    }
    commit_copies();
  }

  __device__ void deliver(std::byte* buffer, int first_key) const {
    if (Quantized && first_key < end_) {
      for_own_pieces([&](int turn, int piece) {
        at<uint4>(buffer, place(piece)) = decode<true>(held_[turn], cache_.format);
      });
    }
  }

 private:
  static constexpr int turn_slices = Threads / (chunk_keys * 8);
  static constexpr int turns = divide_up(key_slices, turn_slices);

  __device__ static int own_token() { return threadIdx.x / 8 % chunk_keys; }
  __device__ static int place(int piece) {
    return swizzled_index(own_token(), piece, chunk_keys) * 16;
  }

  template <typename Function>
  __device__ static void for_own_pieces(const Function& function) {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int slice = turn * turn_slices + threadIdx.x % Threads / (chunk_keys * 8);
      if (slice < key_slices) {
        function(turn, slice * 8 + threadIdx.x % 8);
      }
    }
  }

  const Cache& cache_;
  const PageId* pages_;
  int end_;
  StoredPiece held_[turns];
};

/// One warp's columns of its crew's rows.
template <typename Shape>
class CrewMember {
 public:
  using Tile = LatentTile<Shape::rows>;

  __device__ explicit CrewMember(const Tile& tile)
      : tile_(tile),
        first_row_(warp_index() / crew_warps * fragments * 16),
        part_(warp_index() % crew_warps),
        softmax_{{tile, first_row_}, {tile, first_row_ + 16}} {
#pragma unroll
    for (int i = 0; i < fragments * key_slices; ++i) {
      queries_[i / key_slices][i % key_slices] =
          tile.queries(first_row_ + i / key_slices * 16, i % key_slices * crew_warps + part_);
    }
  }

  /// The whole block calls it. `exchange` has room for each thread's scores.
  __device__ void attend(const std::byte* chunk, int first_key, bool masks, float4* exchange) {
    float scores[fragments][2][4] = {};
    const std::byte* keys = matrix_row<chunk_keys, false>(chunk, 0, 2 * part_);
#pragma unroll
    for (int slice = 0; slice < key_slices; ++slice) {
      const uint4 columns = load_matrices(keys + slice * chunk_slice_bytes);
#pragma unroll
      for (int i = 0; i < fragments; ++i) {
        multiply_halves(scores[i][0], queries_[i][slice], columns.x, columns.y);
        multiply_halves(scores[i][1], queries_[i][slice], columns.z, columns.w);
      }
    }
    sum_over_crew(scores, exchange);

    uint4 weights[fragments];
#pragma unroll
    for (int i = 0; i < fragments; ++i) {
      if (masks) {
        softmax_[i].mask(tile_, scores[i], first_key);
      }
      softmax_[i].weigh(scores[i]);
      if (__any_sync(all_lanes, fminf(softmax_[i].decay(0), softmax_[i].decay(1)) != 1)) {
        softmax_[i].rescale(sums_[i]);
      }
      weights[i] = RunningSoftmax::fragment(scores[i], 0);
    }
    const std::byte* values = matrix_row<chunk_keys, true>(chunk, 0, 2 * part_);
#pragma unroll
    for (int slice = 0; slice < value_slices; ++slice) {
      const uint4 columns = load_matrices_transposed(values + slice * chunk_slice_bytes);
#pragma unroll
      for (int i = 0; i < fragments; ++i) {
        multiply_halves(sums_[i][2 * slice], weights[i], columns.x, columns.y);
        multiply_halves(sums_[i][2 * slice + 1], weights[i], columns.z, columns.w);
      }
    }
  }

  /// Writes each row's mean to `target(row)`, in the form of a LatentSplit's partial result.
  template <typename Target>
  __device__ void store(const Target& target) const {
#pragma unroll
    for (int i = 0; i < 2 * fragments; ++i) {
      const int row = first_row_ + i * 8 + lane_index() / 4;
      const float total = softmax_[i / 2].total(i % 2);
      if (row >= tile_.rows) {
        continue;
      }
      std::byte* mean = target(row);
      const float factor = __fdividef(1, total);
#pragma unroll
      for (int group = 0; group < 2 * value_slices; ++group) {
        const float(&own)[4] = sums_[i / 2][group];
        const int column = group / 2 * 64 + part_ * 16 + group % 2 * 8 + lane_index() % 4 * 2;
        at<uint32_t>(mean, column * 2) =
            pack_halves(own[i % 2 * 2] * factor, own[i % 2 * 2 + 1] * factor);
      }
      if (part_ == 0) {
        at<float>(mean, latent_values * 2) = softmax_[i / 2].top(i % 2) + __log2f(total);
      }
    }
  }

 private:
  static constexpr int fragments = Shape::fragments;

  __device__ void sum_over_crew(float (&scores)[fragments][2][4], float4* exchange) const {
#pragma unroll
    for (int i = 0; i < 2 * fragments; ++i) {
      const float(&own)[4] = scores[i / 2][i % 2];
      exchange[i * Shape::threads + threadIdx.x] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    const float4* crew = exchange + threadIdx.x - part_ * warp_size;
#pragma unroll
    for (int i = 0; i < 2 * fragments * crew_warps; ++i) {
      const int member = i % crew_warps;
      const float4 share = crew[i / crew_warps * Shape::threads + member * warp_size];
      const float shares[] = {share.x, share.y, share.z, share.w};
      float(&own)[4] = scores[i / crew_warps / 2][i / crew_warps % 2];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        own[j] = member == 0 ? shares[j] : own[j] + shares[j];
      }
    }
  }

  const Tile& tile_;
  int first_row_;
  int part_;
  RunningSoftmax softmax_[2];
  uint4 queries_[fragments][key_slices];
  float sums_[fragments][2 * value_slices][4] = {};
};

__device__ std::byte* find_partial(const LatentArguments& arguments, int head, int split) {
  const std::size_t row = blockIdx.y * arguments.heads + head;
  return arguments.partials + (row * arguments.splits + split) * LatentSplit::partial_bytes;
}

template <typename Shape, bool Quantized>
__global__ void __launch_bounds__(Shape::threads, 1)
    attend_kernel(const __grid_constant__ LatentArguments arguments) {
  constexpr int ahead = Shape::stages - 1;
  extern __shared__ __align__(16) std::byte shared[];
  start_next_kernel();
  const LatentTile<Shape::rows> tile(arguments);
  const int split = blockIdx.x / arguments.tiles;
  const int keys = tile.last_key(tile.rows - 1) + 1;
  const int share = split_share(keys, arguments.splits);
  const int begin = split * share;
  const int end = min(begin + share, keys);
  if (tile.rows <= 0 || begin >= end) {
    await_inputs();
    return;
  }
  if (arguments.splits > 1 && tile.first == 0) {
    // Memory would be idle during the small kernel before this one.
    constexpr int early_pages = 4;
    const int page = begin / page_tokens + warp_index();
    if (warp_index() < early_pages && page * page_tokens < end) {
      prefetch_to_l2(arguments.cache.sheet(tile.pages[page]), arguments.cache.sheet_bytes);
    }
  }

  await_inputs();
  ChunkLoader<Shape::threads, Quantized> loader(arguments.cache, tile.pages, end);
  const auto buffer = [&](int chunk) { return shared + chunk % Shape::stages * chunk_bytes; };
#pragma unroll
  for (int chunk = 0; chunk < ahead; ++chunk) {
    loader.request(buffer(chunk), begin + chunk * chunk_keys);
    loader.deliver(buffer(chunk), begin + chunk * chunk_keys);
  }
  CrewMember<Shape> member(tile);
  auto* exchange = &at<float4>(shared, Shape::stages * chunk_bytes);
  const int seen_by_all = tile.last_key(0) + 1;
  for (int chunk = 0, first = begin; first < end; ++chunk, first += chunk_keys) {
    await_copies<ahead - 1>(ahead - 1);
    __syncthreads();
    loader.request(buffer(chunk + ahead), first + ahead * chunk_keys);
    member.attend(buffer(chunk), first, first + chunk_keys > seen_by_all, exchange);
    loader.deliver(buffer(chunk + ahead), first + ahead * chunk_keys);
  }
  member.store([&](int row) {
    return arguments.splits > 1 ? find_partial(arguments, tile.first + row, split) : tile.row(row);
  });
}

constexpr int merge_lanes = 8;
constexpr int merge_threads = 128;
constexpr int merge_bands = latent_values / 8 * merge_lanes / merge_threads;

/// A block takes a band of one head's columns. Neighbouring lanes share a piece's splits.
__global__ void __launch_bounds__(merge_threads)
    merge_kernel(const __grid_constant__ LatentArguments arguments) {
  constexpr int turns = LatentSplit::most / merge_lanes;
  start_next_kernel();
  const PackedSegment& segment = arguments.segments[blockIdx.y];
  const int keys = segment.position + 1;
  const int splits = divide_up(keys, split_share(keys, arguments.splits));
  const int head = blockIdx.x / merge_bands;
  const int piece = (blockIdx.x % merge_bands * merge_threads + threadIdx.x) / merge_lanes;
  const std::size_t row = std::size_t{1} * segment.first_row * arguments.heads + head;
  await_inputs();
  if (head >= arguments.heads) {
    return;
  }
  uint4 means[turns];
  float logs[turns];
  float top = -FLT_MAX;
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int split = turn * merge_lanes + threadIdx.x % merge_lanes;
    const std::byte* partial = find_partial(arguments, head, split);
    means[turn] = split < splits ? at<uint4>(partial, piece * 16) : uint4{};
    logs[turn] = split < splits ? at<float>(partial, latent_values * 2) : -INFINITY;
    top = fmaxf(top, logs[turn]);
  }
  top = lanes_max<merge_lanes>(top);
  Piece sum{};
  float total = 0;
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const float weight = fast_exp2(logs[turn] - top);
    sum.add(Piece::from_halves(means[turn]), weight);
    total += weight;
  }
#pragma unroll
  for (float& value : sum.values) {
    value = lanes_sum<merge_lanes>(value);
  }
  const uint4 mean = sum.to_halves(__fdividef(1, lanes_sum<merge_lanes>(total)));
  if (threadIdx.x % merge_lanes == 0) {
    at<uint4>(arguments.rows + row * latent_row_bytes, piece * 16) = mean;
  }
}

template <typename Shape>
void attend(Stream& stream, const LatentArguments& arguments, int segments, const ChainLink& link) {
  const bool halves = arguments.cache.format == WeightFormat::f16;
  stream.launch(halves ? attend_kernel<Shape, false> : attend_kernel<Shape, true>,
                link.pad({dim3(arguments.tiles * arguments.splits, segments), Shape::threads,
                          Shape::shared_bytes}),
                arguments);
}

}  // namespace

void attend_latent_rows(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                        int blocks, std::byte* rows, std::byte* partials, const ChainLink& link) {
  const int count = batch.single_rows.count;
  LatentArguments arguments = LatentTile<SingleRows::rows>::arguments(
      layer, batch, {batch.single_rows.segments, count, 1}, rows);
  arguments.splits = LatentSplit::count(blocks, layer.heads, batch.decodes ? 1 : count);
  arguments.partials = partials;
  attend<SingleRows>(stream, arguments, count, link);
  if (arguments.splits > 1) {
    stream.launch(merge_kernel, link.pad({dim3(layer.heads * merge_bands, count), merge_threads}),
                  arguments);
  }
}

void attend_latent_prompts(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                           std::byte* rows) {
  attend<Prompts>(stream, LatentTile<Prompts::rows>::arguments(layer, batch, batch.prompts, rows),
                  batch.prompts.count, {});
}

}  // namespace kamerton::cuda
