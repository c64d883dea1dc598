// Choosing the spans for sparse attention, in three kernels.
//
// The first stores the keys and rounds the queries to halves. A span's last token rounds the keys
// of its other tokens itself if they are in the batch, so no block waits for another.
//
// The second scores. A warp takes the keys of 32 spans straight from the cache into tensor-core
// fragments, where they stay while tokens pass over them eight at a time, a head after another. The
// queries lie as [head][32 elements][batch row], so a fragment of them is one run of bytes, which
// the block's warps share through L1.
//
// The third finds the lowest score within a row's budget, by counting 11 bits at a time: scores are
// not negative, so they order as integers. Prefix sums then give each chosen span its place. Only
// integers are added atomically, so the choice is exact and repeats.

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/head.cuh"
#include "backends/cuda/kernels/index.h"
#include "backends/cuda/kernels/mixers.cuh"
#include "backends/cuda/kernels/scan.cuh"

namespace kamerton::cuda {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warp_size;

/// Where a piece of a prepared query lies, in bytes.
template <int Width>
__device__ std::size_t query_place(int batch_rows, int row, int head, int piece) {
  const std::size_t run = head * (Width / 32) + piece / 4;
  return ((run * batch_rows + row) * 4 + piece % 4) * 16;
}

struct StoreArguments {
  IndexLayer layer;
  DeviceBatch batch;
  SegmentList list;
  std::byte* queries;
  Lookahead lookahead;
};

/// One row's work. Neighbouring threads hold the pieces of a head.
template <int Width, bool Quantized>
class RowStore {
 public:
  __device__ RowStore(const StoreArguments& arguments, const PackedSegment& segment, int token)
      : arguments_(arguments),
        layer_(arguments.layer.heads),
        row_(segment.first_row + token),
        position_(segment.position + token),
        fresh_rows_(segment.earlier + token),
        page_(arguments.batch.words[segment.pages + position_ / page_tokens]),
        piece_(threadIdx.x % pieces) {}

  /// For one warp.
  __device__ void store_key(float (&mean)[Width]) const {
    const int span_tokens = arguments_.layer.span_tokens;
    const bool ends_span = (position_ + 1) % span_tokens == 0;
    const int earlier = ends_span ? span_tokens - 1 : 0;
    const DeviceBatch& batch = arguments_.batch;
    const int first = position_ - earlier;
    const PieceTransform<Width> transform(layer_, key_role, piece_, first,
                                          {batch.span_shifts + row_, batch.rows, first});
    const Sheet<Width, Quantized> sheet(layer_.keys, page_, 0);
    await_inputs();
    Piece key = load_key(0);
#pragma unroll 3
    for (int back = 1; back <= earlier; ++back) {
      const StoredPiece stored = back <= fresh_rows_
                                     ? encode<Quantized>(load_key(back), sheet.format())
                                     : sheet.load((position_ - back) % page_tokens, piece_);
      key.add(Piece::from_halves(decode<Quantized>(stored, sheet.format())), 1);
    }
    if (ends_span) {
      key.scale(1.0F / static_cast<float>(span_tokens));
      key.store(mean, piece_ * 8, Width);
      __syncwarp();
      key = transform.apply(mean, key);
    }
    sheet.store(position_ % page_tokens, piece_, encode<Quantized>(key, sheet.format()));
  }

  /// For all warps but the first.
  __device__ void prepare_queries() const {
    constexpr int warp_heads = warp_size / pieces;
    const PieceTransform<Width> transform(layer_, query_role, piece_, position_,
                                          {arguments_.batch.places + row_, arguments_.batch.rows});
    await_inputs();
    for (int first = (warp_index() - 1) * warp_heads; first < layer_.heads;
         first += (store_warps - 1) * warp_heads) {
      const int head = min(first + lane_index() / pieces, layer_.heads - 1);
      at<uint4>(arguments_.queries + query_place<Width>(arguments_.batch.rows, row_, head, piece_),
                0) = transform.apply(find_head(layer_, row_, query_role, head)).to_halves();
    }
  }

  static constexpr int store_warps = 4;

 private:
  static constexpr int pieces = Width / 8;

  __device__ Piece load_key(int back) const {
    return Piece::load(find_head(layer_, row_ - back, key_role, 0), piece_ * 8, layer_.head_width);
  }

  const StoreArguments& arguments_;
  const AttentionLayer& layer_;
  int row_;
  int position_;
  int fresh_rows_;  ///< Those of its sequence that come before it in the batch.
  PageId page_;
  int piece_;
};

template <int Width, bool Quantized>
__global__ void store_kernel(const __grid_constant__ StoreArguments arguments) {
  __shared__ __align__(16) float mean[Width];
  const SegmentList& list = arguments.list;
  const int index = blockIdx.x / list.most_rows;
  const int token = blockIdx.x % list.most_rows;
  start_next_kernel();
  if (index < list.count && token < list.segments[index].rows) {
    const RowStore<Width, Quantized> row(arguments, list.segments[index], token);
    if (warp_index() == 0) {
      row.store_key(mean);
    } else {
      row.prepare_queries();
    }
  }
  await_inputs();
  look_ahead(arguments.lookahead);
}

struct SlabArguments {
  IndexLayer layer;
  DeviceBatch batch;
  const std::byte* queries;
  IndexSlab slab;
};

constexpr int warp_spans = 32;
constexpr int mma_tokens = 8;
constexpr int block_tokens = 64;

/// A warp's spans. Lane 4g + t holds pieces t, t + 4, ... of spans g, g + 8, g + 16 and g + 24.
template <int Width, bool Quantized>
class SpanKeys {
 public:
  /// Spans from `end` on may hold NaN, so their lanes read the last full one instead.
  __device__ SpanKeys(const IndexLayer& layer, const PageId* pages, int first, int end)
      : first_(first), end_(end) {
    const Cache& cache = layer.heads.keys;
#pragma unroll
    for (int i = 0; i < own_spans; ++i) {
      const int position = (min(span(i), end - 1) + 1) * layer.span_tokens - 1;
      const Sheet<Width, Quantized> sheet(cache, pages[position / page_tokens], 0);
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        keys_[i][run] = sheet.load(position % page_tokens, 4 * run + lane_index() % 4);
      }
    }
#pragma unroll
    for (int i = 0; i < own_spans * runs; ++i) {
      keys_[i / runs][i % runs] = decode<Quantized>(keys_[i / runs][i % runs], cache.format);
    }
  }

  /// Scores up to `mma_tokens` of the batch's rows. `scores` is the place for the first.
  __device__ void score(const SlabArguments& arguments, int first_row, int rows,
                        float* scores) const {
    const int row = first_row + min(lane_index() / 4, rows - 1);
    float totals[own_spans / 2][4] = {};
#pragma unroll 2
    for (int head = 0; head < arguments.layer.heads.heads; ++head) {
      float dots[own_spans / 2][4] = {};
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        const int piece = 4 * run + lane_index() % 4;
        const uint4 query = at<uint4>(
            arguments.queries + query_place<Width>(arguments.batch.rows, row, head, piece), 0);
#pragma unroll
        for (int i = 0; i < own_spans / 2; ++i) {
          const uint4& upper = keys_[2 * i][run];
          const uint4& lower = keys_[2 * i + 1][run];
          multiply_halves(dots[i], {upper.x, lower.x, upper.y, lower.y}, query.x, query.y);
          multiply_halves(dots[i], {upper.z, lower.z, upper.w, lower.w}, query.z, query.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * own_spans; ++i) {
        totals[i / 4][i % 4] += fmaxf(dots[i / 4][i % 4], 0);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * own_spans; ++i) {
      const int token = lane_index() % 4 * 2 + i % 2;
      store_if(token < rows && span(i / 2) < end_,
               scores + token * arguments.slab.pitch() + span(i / 2), totals[i / 4][i % 4]);
    }
  }

 private:
  static constexpr int own_spans = warp_spans / 8;
  static constexpr int runs = Width / 32;

  __device__ int span(int index) const {
    return first_ + 8 * index + lane_index() / 4;
  }

  int first_;
  int end_;
  uint4 keys_[own_spans][runs];
};

/// The grid is [blocks that share out the spans][runs of tokens][segments]. The rows of a tentative
/// segment are scored together, if the slab holds them all.
template <int Width, bool Quantized>
__global__ void __launch_bounds__(threads, Width <= 128 ? 2 : 1)
    score_kernel(const __grid_constant__ SlabArguments arguments) {
  const IndexLayer& layer = arguments.layer;
  const IndexSlab& slab = arguments.slab;
  start_next_kernel();
  const PackedSegment segment = gather_rows(slab.segments[blockIdx.z]);
  const int skipped = blockIdx.y * block_tokens;
  const int first_token = slab.first_token + skipped;
  const int tokens =
      min(segment.rows - first_token, min(block_tokens, slab.tokens + segment.later - skipped));
  const int spans = layer.full_spans(segment.position + first_token + tokens - 1);
  float* scores = slab.scores + std::size_t{blockIdx.z * slab.tokens + skipped} * slab.pitch();
  await_inputs();
  if (tokens <= 0 || spans <= layer.budget) {
    return;
  }
  for (int first = (warp_index() * gridDim.x + blockIdx.x) * warp_spans; first < spans;
       first += warps * gridDim.x * warp_spans) {
    const SpanKeys<Width, Quantized> keys(layer, arguments.batch.words + segment.pages, first,
                                          spans);
    for (int token = 0; token < tokens; token += mma_tokens) {
      keys.score(arguments, segment.first_row + first_token + token,
                 min(mma_tokens, tokens - token), scores + token * slab.pitch());
    }
  }
}

constexpr int choice_threads = max_experts;  // For `scan_block`.
constexpr int digit_bits = 11;
constexpr int own_bins = (1 << digit_bits) / choice_threads;
constexpr int own_scores = IndexSlab::score_granule;

struct ChoiceShared {
  /// By digit. Scores with other higher bits count in a spare for each lane, which saves a branch.
  int counts[(1 << digit_bits) + warp_size];
  int2 found;  ///< A digit, and how many more scores are wanted from those that have it.
};

/// A thread's share of a tile of scores, as integers. They are negative past the row's end.
using Tile = int[own_scores];

/// A row's scores, which the block takes a tile at a time. If `InOrder`, a thread's are side by
/// side. Otherwise each load of a warp is one run of bytes, which is faster.
template <bool InOrder>
class ScoreRow {
 public:
  __device__ ScoreRow(const float* scores, int count)
      : scores_(reinterpret_cast<const uint4*>(scores)), count_(count), first_tile_(load(0)) {}

  /// Calls `function(tile, the span of its first score)` for each tile, in the whole block.
  template <typename Function>
  __device__ void for_each_tile(const Function& function) const {
    Quads next = first_tile_;
#pragma unroll 1
    for (int first = 0; first < count_; first += tile_scores) {
      Tile tile;
#pragma unroll
      for (int i = 0; i < own_scores; ++i) {
        tile[i] = span(first, i) < count_ ? static_cast<int>(word_of(next[i / 4], i % 4)) : -1;
      }
      next = load(first + tile_scores);
      function(tile, span(first, 0));
    }
  }

 private:
  using Quads = std::array<uint4, own_scores / 4>;
  static constexpr int tile_scores = choice_threads * own_scores;

  __device__ static int span(int first, int index) {
    const int thread = static_cast<int>(threadIdx.x);
    return first + (InOrder ? thread * own_scores + index
                            : (index / 4 * choice_threads + thread) * 4 + index % 4);
  }

  __device__ Quads load(int first) const {
    Quads quads;
#pragma unroll
    for (int i = 0; i < own_scores; i += 4) {
      quads[i / 4] = span(first, i) < count_ ? scores_[span(first, i) >> 2] : uint4{};
    }
    return quads;
  }

  const uint4* scores_;
  int count_;
  Quads first_tile_;
};

/// A row chooses all scores above `score`, and the first `ties` that equal it.
struct Threshold {
  int score;
  int ties;
};

/// Adds the `bits` from `shift` on to a threshold whose higher bits are known.
__device__ Threshold refine(const ScoreRow<false>& row, Threshold known, int shift, int bits,
                            ChoiceShared& shared) {
  // The highest digits come first.
  const auto digit = [](int index) {
    return (1 << digit_bits) - 1 - threadIdx.x * own_bins - index;
  };
#pragma unroll
  for (int i = 0; i < own_bins; ++i) {
    shared.counts[digit(i)] = 0;
  }
  __syncthreads();
  row.for_each_tile([&](const Tile& tile, int /*first_span*/) {
#pragma unroll
    for (const int score : tile) {
      const uint32_t rest = static_cast<uint32_t>(score ^ known.score) >> shift;
      atomicAdd(&shared.counts[rest < 1U << bits ? rest : (1 << digit_bits) + lane_index()], 1);
    }
  });
  __syncthreads();
  int own = 0;
#pragma unroll
  for (int i = 0; i < own_bins; ++i) {
    own += shared.counts[digit(i)];
  }
  int wanted = known.ties - scan_block(own).x;
#pragma unroll
  for (int i = 0; i < own_bins; ++i) {
    const int count = shared.counts[digit(i)];
    if (wanted > 0 && wanted <= count) {
      shared.found = {static_cast<int>(digit(i)), wanted};
    }
    wanted -= count;
  }
  __syncthreads();
  return {known.score | shared.found.x << shift, shared.found.y};
}

__device__ void write_chosen(const ScoreRow<true>& row, Threshold threshold, float* output) {
  int2 passed{};  // The scores above the threshold, and equal to it, in earlier tiles.
  row.for_each_tile([&](const Tile& tile, int first_span) {
    int counts = 0;  // The same two, in 16 bits each.
#pragma unroll
    for (const int score : tile) {
      counts += score > threshold.score ? 1 : score == threshold.score ? 1 << 16 : 0;
    }
    const int2 sums = scan_block(counts);
    int ties = passed.y + (sums.x >> 16);
    int place = passed.x + (sums.x & 0xFFFF) + min(ties, threshold.ties);
#pragma unroll
    for (int i = 0; i < own_scores; ++i) {
      const int score = tile[i];
      const bool chosen = score > threshold.score - (ties < threshold.ties ? 1 : 0);
      store_if(chosen, output + place, static_cast<float>(first_span + i));
      place += chosen ? 1 : 0;
      ties += score == threshold.score ? 1 : 0;
    }
    passed = {passed.x + (sums.y & 0xFFFF), passed.y + (sums.y >> 16)};
  });
}

/// A block takes a row.
__global__ void __launch_bounds__(choice_threads, 2)
    choose_kernel(const __grid_constant__ SlabArguments arguments) {
  __shared__ ChoiceShared shared;
  const IndexLayer& layer = arguments.layer;
  const IndexSlab& slab = arguments.slab;
  start_next_kernel();
  const int index = blockIdx.x / slab.tokens;
  const int token = slab.first_token + blockIdx.x % slab.tokens;
  const PackedSegment segment = index < slab.count ? slab.segments[index] : PackedSegment{};
  await_inputs();
  if (token >= segment.rows) {
    return;
  }
  const int spans = layer.full_spans(segment.position + token);
  float* output = layer.output + static_cast<std::size_t>(segment.first_row + token) * layer.budget;
  if (spans <= layer.budget) {
    for (int span = threadIdx.x; span < layer.budget; span += choice_threads) {
      output[span] = span < spans ? static_cast<float>(span) : -1;
    }
    return;
  }
  const float* scores = slab.scores + std::size_t{blockIdx.x} * slab.pitch();
  const ScoreRow<false> row(scores, spans);
  Threshold threshold{0, layer.budget};
#pragma unroll 1
  for (int unknown = 31; unknown > 0; unknown -= digit_bits) {
    const int bits = min(unknown, digit_bits);
    threshold = refine(row, threshold, unknown - bits, bits, shared);
  }
  write_chosen({scores, spans}, threshold, output);
}

}  // namespace

void store_index_keys(Stream& stream, const IndexLayer& layer, const DeviceBatch& batch,
                      std::byte* queries, const ChainLink& link) {
  with_narrow_sheet_kind(layer.heads, [&]<int Width, bool Quantized>() {
    for (const SegmentList& list : {batch.single_rows, batch.prompts}) {
      const LaunchShape shape{dim3(list.count * list.most_rows),
                              RowStore<Width, Quantized>::store_warps * warp_size};
      if (list.count > 0) {
        stream.launch(store_kernel<Width, Quantized>, link.pad(shape, Width * sizeof(float)),
                      {layer, batch, list, queries, link.lookahead});
      }
    }
  });
}

void choose_spans(Stream& stream, const Hardware& hardware, const IndexLayer& layer,
                  const DeviceBatch& batch, const std::byte* queries, const IndexSlab& slab,
                  const ChainLink& link) {
  const SlabArguments arguments{layer, batch, queries, slab};
  if (slab.most_spans > layer.budget) {
    // A lone token's spans are spread thinly, since each multiprocessor reads only so fast.
    const int blocks = slab.tokens == 1 ? hardware.multiprocessors
                                        : divide_up(slab.most_spans, warps * warp_spans);
    const LaunchShape shape{dim3(blocks, divide_up(slab.tokens, block_tokens), slab.count),
                            threads};
    with_narrow_sheet_kind(layer.heads, [&]<int Width, bool Quantized>() {
      stream.launch(score_kernel<Width, Quantized>, link.pad(shape), arguments);
    });
  }
  constexpr int shared_bytes = sizeof(ChoiceShared) + choice_threads / warp_size * sizeof(int);
  stream.launch(
      choose_kernel,
      link.pad({dim3(slab.count * slab.tokens), choice_threads}, round_up(shared_bytes, 128)),
      arguments);
}

}  // namespace kamerton::cuda
