// The best few of a hundred thousand logits, without sorting them.
//
// The first kernel deals runs of 32 tokens out to 256 chunks, and a warp summarises each. The k-th
// best of the chunks' winners is a lower bound for the k-th best token, and only the k best chunks
// can hold a token above it. So the second kernel scans those and ranks the few that pass.

#include <cfloat>

#include "backends/cuda/kernels/primitives.cuh"
#include "backends/cuda/kernels/select.h"

namespace kamerton::cuda {
namespace {

constexpr int summary_warps = 4;
constexpr int rank_threads = 1024;
constexpr int capacity = 2048;
constexpr int chunk_stride = select_chunks * warp_size;
constexpr int loads_at_once = 8;

struct Arguments {
  Selector selector;
  const PackedOutput* requests;
  const std::int32_t* words;
};

/// Orders candidates as integers: by logit, then by the lower token. Zero is no candidate.
using Key = unsigned long long;

__device__ Key make_key(float logit, int token) {
  const uint32_t bits = __float_as_uint(__fadd_rn(logit, 0));
  const uint32_t ordered = logit < 0 ? ~bits : bits | 0x80000000U;
  return logit > -INFINITY ? Key{ordered} << 32 | ~static_cast<uint32_t>(token) : 0;
}

__device__ Candidate from_key(Key key) {
  const auto ordered = static_cast<uint32_t>(key >> 32);
  const uint32_t bits = ordered >> 31 != 0 ? ordered & 0x7FFFFFFFU : ~ordered;
  return {static_cast<Token>(~key), __uint_as_float(bits)};
}

/// A warp calls `function(token, logit)` for every token of a chunk, with its loads batched.
template <typename Function>
__device__ void scan_chunk(const float* logits, int vocabulary, int chunk,
                           const Function& function) {
  for (int first = chunk * warp_size + lane_index(); first < vocabulary;
       first += loads_at_once * chunk_stride) {
    float values[loads_at_once];
#pragma unroll
    for (int i = 0; i < loads_at_once; ++i) {
      values[i] = logits[min(first + i * chunk_stride, vocabulary - 1)];
    }
#pragma unroll
    for (int i = 0; i < loads_at_once; ++i) {
      if (first + i * chunk_stride < vocabulary) {
        function(first + i * chunk_stride, values[i]);
      }
    }
  }
}

__device__ void merge_across_warp(float& top, float& sum) {
  const float own = top;
  top = lanes_max(own);
  sum = lanes_sum(sum * __expf(own - top));
}

__global__ void summarize_chunks(const Arguments arguments) {
  const Selector& selector = arguments.selector;
  const PackedOutput request = arguments.requests[blockIdx.y];
  const int chunk = blockIdx.x * summary_warps + warp_index();
  float* logits = selector.logits + std::size_t{blockIdx.y} * selector.vocabulary;
  const auto* adjustments =
      reinterpret_cast<const LogitAdjustment*>(arguments.words + request.adjustments);
  const std::int32_t* allowed = arguments.words + request.mask;
  start_next_kernel();
  await_inputs();

  if (const float cap = selector.soft_cap; cap != 0) {
    scan_chunk(logits, selector.vocabulary, chunk,
               [&](int token, float logit) { logits[token] = cap * tanhf(logit / cap); });
    __syncwarp();
  }
  for (int index = lane_index(); index < request.adjustment_count; index += warp_size) {
    const auto [token, bias, repeat_penalty, penalty] = adjustments[index];
    if (token / warp_size % select_chunks == chunk) {
      const float logit = logits[token] + bias;
      logits[token] =
          (logit > 0 ? logit / repeat_penalty : __fmul_rn(logit, repeat_penalty)) - penalty;
    }
  }
  __syncwarp();

  Key best = 0;
  float top = -FLT_MAX;
  float sum = 0;
  scan_chunk(logits, selector.vocabulary, chunk, [&](int token, float logit) {
    if (request.mask != 0 && (allowed[token / 32] >> token % 32 & 1) == 0) {
      logits[token] = -INFINITY;
      return;
    }
    best = max(best, make_key(logit, token));
    const float previous = top;
    top = fmaxf(top, logit);
    sum = sum * __expf(previous - top) + __expf(logit - top);
  });
  merge_across_warp(top, sum);
  best = lanes_max(best);
  if (lane_index() == 0) {
    selector.summaries[blockIdx.y * select_chunks + chunk] = {best, top, sum};
  }
}

/// The block calls `function(rank, key)` once for each candidate among `keys`. Four lanes share the
/// comparisons for a key.
template <typename Function>
__device__ void rank_keys(const Key* keys, int count, const Function& function) {
  for (int first = warp_index() * 8; first < count; first += rank_threads / 4) {
    const int index = first + lane_index() / 4;
    const Key key = index < count ? keys[index] : 0;
    int better = 0;
#pragma unroll 8
    for (int other = lane_index() % 4; other < count; other += 4) {
      better += keys[other] > key ? 1 : 0;
    }
    better = lanes_sum<4>(better);
    if (lane_index() % 4 == 0 && key != 0) {
      function(better, key);
    }
  }
}

__global__ void __launch_bounds__(rank_threads) rank_candidates(const Arguments arguments) {
  __shared__ Key keys[capacity];
  __shared__ Key winners[max_candidates];
  __shared__ int found;
  const Selector& selector = arguments.selector;
  const int wanted = arguments.requests[blockIdx.x].candidates;
  const float* logits = selector.logits + std::size_t{blockIdx.x} * selector.vocabulary;
  const ChunkSummary* summaries = selector.summaries + blockIdx.x * select_chunks;
  SelectResult& result = selector.results[blockIdx.x];
  if (threadIdx.x < max_candidates) {
    winners[threadIdx.x] = 0;
  }
  await_inputs();

  if (threadIdx.x < select_chunks) {
    keys[threadIdx.x] = summaries[threadIdx.x].best;
  } else if (threadIdx.x >= rank_threads - warp_size) {
    constexpr int share = select_chunks / warp_size;
    const ChunkSummary* own = summaries + lane_index() * share;
    float top = -FLT_MAX;
    float sum = 0;
    for (int i = 0; i < share; ++i) {
      top = fmaxf(top, own[i].top);
    }
    for (int i = 0; i < share; ++i) {
      sum += own[i].sum * __expf(own[i].top - top);
    }
    merge_across_warp(top, sum);
    result.log_denominator = top + logf(sum);
  }

  // Each round ranks `count` keys, and then collects those that are no worse than the last winner.
  // Only if they overflow does it take more than one.
  const auto keep_winners = [&](int count) {
    __syncthreads();
    rank_keys(keys, count, [&](int rank, Key key) {
      if (rank < wanted) {
        winners[rank] = key;
      }
    });
    __syncthreads();
  };
  keep_winners(select_chunks);
  constexpr int warps = rank_threads / warp_size;
  const int slot = warp_index() + lane_index() * warps;
  const Key own_winner = slot < wanted ? winners[slot] : 0;
  for (bool complete = wanted == 1; !complete;) {
    const Key bound = max(winners[wanted - 1], Key{1});
    if (threadIdx.x == 0) {
      found = 0;
    }
    __syncthreads();
    for (int turn = 0; turn < max_candidates / warps; ++turn) {
      const Key winner = __shfl_sync(all_lanes, own_winner, turn);
      if (winner == 0) {
        break;
      }
      const int chunk = from_key(winner).token / warp_size % select_chunks;
      scan_chunk(logits, selector.vocabulary, chunk, [&](int token, float logit) {
        const Key key = make_key(logit, token);
        const int place = key >= bound ? atomicAdd(&found, 1) : capacity;
        if (place < capacity) {
          keys[place] = key;
        }
      });
    }
    __syncthreads();
    complete = found <= capacity;
    keep_winners(min(found, capacity));
  }

  const bool holds_winner = threadIdx.x < wanted && winners[threadIdx.x] != 0;
  if (holds_winner) {
    result.candidates[threadIdx.x] = from_key(winners[threadIdx.x]);
  }
  const int count = __syncthreads_count(holds_winner);
  if (threadIdx.x == 0) {
    result.count = count;
  }
}

}  // namespace

void select(Stream& stream, const Selector& selector, const DeviceBatch& batch) {
  const Arguments arguments{selector, batch.requests, batch.words};
  stream.launch(summarize_chunks,
                {dim3(select_chunks / summary_warps, batch.outputs), summary_warps * warp_size},
                arguments);
  stream.launch(rank_candidates, {dim3(batch.outputs), rank_threads}, arguments);
}

}  // namespace kamerton::cuda
