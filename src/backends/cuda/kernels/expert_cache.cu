// The cache of experts lives on the device. This kernel reads misses straight from pinned memory,
// and posts the others to a thread that watches it. So no call to the driver depends on a choice,
// and a step is still one graph.
//
// Every block makes the same decisions, with a thread for each expert. It posts its share of the
// tokens, and then copies its share of each record. The last to finish writes the new state.

#include "backends/cuda/kernels/expert_cache.h"
#include "backends/cuda/kernels/matvec.cuh"
#include "backends/cuda/kernels/scan.cuh"

namespace kamerton::cuda {
namespace {

struct Shared {
  // By expert.
  alignas(16) uint32_t keys[max_experts];
  int rows[max_experts];
  int last_tokens[max_experts];  ///< Counted from 1.
  int slots[max_experts];        ///< Or ExpertChoice::on_host.
  // By upload.
  const std::byte* sources[max_experts];
  int targets[max_experts];

  alignas(16) float squares[matvec_warps];
};

/// How many experts have a larger key than this thread's, or an equal one and a lower number. A key
/// of 0 has no rank. The whole block must call it.
__device__ int rank_by(uint32_t key, int experts, Shared& shared) {
  __syncthreads();
  shared.keys[threadIdx.x] = key;
  __syncthreads();
  int rank = key > 0 ? 0 : max_experts;
  for (int first = 0; key > 0 && first < experts; first += 4) {
    const uint4 others = *reinterpret_cast<const uint4*>(shared.keys + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rank += word_of(others, i) > key - (first + i < threadIdx.x ? 1 : 0) ? 1 : 0;
    }
  }
  return rank;
}

/// It goes by the batch, which unlike the state cannot change while the kernel runs.
__device__ bool is_forced_miss(const Fetch& fetch) {
  uint32_t hash = (__float_as_uint(fetch.choice.weight(0, 0)) + threadIdx.x) * 0x9E3779B1U;
  hash = (hash ^ hash >> 15) * 0x85EBCA6BU;
  return __umulhi(hash, 100) < fetch.forced_percent;
}

/// What one thread knows of its expert.
struct Expert {
  CacheState::Entry entry;
  uint32_t age;
  int rows;
  bool prefetched;
  bool missing;
};

/// Picks the misses to upload, and their slots. Those with most rows come first, and then those
/// that were last needed most lately.
__device__ void place_misses(const Fetch& fetch, int uploads, Expert& expert, Shared& shared) {
  constexpr uint32_t oldest = (1U << 23) - 1;
  const ExpertPool& pool = fetch.pool;
  const bool absent = expert.entry.slot < 0;
  const uint32_t age = min(expert.age, oldest);
  const int spare = pool.first_spare + scan_block(absent ? 1 : 0).x;
  const uint32_t claim = absent ? min(expert.rows, 255) << 23 | (oldest - age) : 1;
  const int rank = rank_by(expert.missing ? claim : 0, pool.experts, shared);
  if (rank < uploads) {
    shared.targets[rank] = absent ? spare : expert.entry.slot;
    shared.sources[rank] =
        expert.prefetched ? pool.slot(spare) : pool.records + threadIdx.x * pool.record_bytes;
  }
  const int newcomers = __syncthreads_count(absent && rank < uploads);
  if (const int turn = rank_by(absent || expert.rows > 0 ? 0 : age + 1, pool.experts, shared);
      turn < newcomers) {
    shared.targets[turn] = expert.entry.slot;
    expert.entry.slot = -1;
  }
  __syncthreads();
  if (expert.missing) {
    const int slot = rank < uploads ? shared.targets[rank] : ExpertChoice::on_host;
    shared.slots[threadIdx.x] = slot;
    expert.entry.slot = slot >= 0 && slot < pool.first_spare ? slot : expert.entry.slot;
  }
  __syncthreads();
}

/// Rounds a token's input as the gate's kernel does, into the mailbox. Returns its RMS factor.
__device__ float post_input(const Delegation& delegation, int token, Shared& shared) {
  Input input = delegation.input;
  input.rows += token * input.width;
  InputBlock* blocks = delegation.postbox.mailbox.inputs +
                       token * round_up(input.width, tile_columns) / InputBlock::columns;
  const auto store = [&](int index, const Piece& values) {
    const QuantizedPiece piece = quantize(values);
    const int half = lanes_sum<2>(sum_bytes(piece.bytes));
    const int other_half = __shfl_xor_sync(all_lanes, half, 2);
    auto* block = reinterpret_cast<std::byte*>(blocks + index / 4);
    at<uint2>(block, index % 4 * 8) = piece.bytes;
    if (index % 4 == 0) {
      at<int4>(block, InputBlock::columns) = {__float_as_int(piece.scale),
                                              __float_as_int(piece.sum), half, other_half};
    }
  };
  const int readers = delegation.input_threads;
  const float squares = threadIdx.x >= readers ? 0
                        : input.norm_weight != nullptr
                            ? matvec::read_input<2, true>(input, readers, store)
                            : matvec::read_input<2, false>(input, readers, store);
  shared.squares[warp_index()] = lanes_sum(squares);
  __syncthreads();
  return matvec::input_factor(input, shared.squares);
}

__device__ void post_request(const Fetch& fetch, Shared& shared) {
  const ExpertChoice& choice = fetch.choice;
  const auto& [mailbox, counts, arrivals] = fetch.delegation.postbox;
  const int rank = threadIdx.x;
  for (int token = blockIdx.x; token < fetch.tokens; token += gridDim.x) {
    float* route = mailbox.routes + token * (2 * choice.used + 1);
    bool delegated = false;
    if (rank < choice.used) {
      delegated = shared.slots[choice.expert(token, rank)] == ExpertChoice::on_host;
      route[rank] = delegated ? choice.row(token)[rank] : -1;
      route[choice.used + rank] = choice.weight(token, rank);
    }
    if (__syncthreads_or(delegated)) {
      const float factor = post_input(fetch.delegation, token, shared);
      if (rank == 0) {
        route[2 * choice.used] = factor;
      }
    }
  }
  if (arrived_last(*arrivals, min(fetch.tokens, gridDim.x)) && threadIdx.x == 0) {
    mailbox.header->tokens = fetch.tokens;
    mailbox.header->experts = fetch.delegation.experts;
    store_flag<Scope::system>(&mailbox.header->asked, ++counts->asked);
  }
}

__device__ void copy_record(const ExpertPool& pool, const std::byte* source, int slot) {
  const auto* from = reinterpret_cast<const uint4*>(source);
  auto* to = reinterpret_cast<uint4*>(pool.slot(slot));
  const int vectors = from != to ? static_cast<int>(pool.record_bytes / sizeof(uint4)) : 0;
  for (int index = blockIdx.x * max_experts + threadIdx.x; index < vectors;
       index += gridDim.x * max_experts) {
    to[index] = __ldcs(from + index);
  }
}

/// Tells the products where each chosen expert is.
__device__ void write_places(const Fetch& fetch, const Shared& shared) {
  const auto has_few = [&](int expert) { return shared.rows[expert] <= fetch.few_rows; };
  if (threadIdx.x < fetch.pool.experts) {
    fetch.pool.found[threadIdx.x] = has_few(threadIdx.x) ? -1 : shared.slots[threadIdx.x];
  }
  const int width = 2 * fetch.choice.used + 1;
  for (int index = threadIdx.x; fetch.few_rows > 0 && index < fetch.tokens * width;
       index += max_experts) {
    float value = fetch.choice.route[index];
    if (index % width < fetch.choice.used) {
      const auto expert = static_cast<int>(value);
      value = static_cast<float>(has_few(expert) ? shared.slots[expert] : ExpertChoice::left_out);
    }
    fetch.pool.route[index] = value;
  }
}

__device__ void add_to_tally(const Fetch& fetch, const Expert& expert, int missed, int uploads) {
  const int needed = __syncthreads_count(expert.rows > 0);
  const int prefetched = __syncthreads_count(expert.prefetched && expert.rows == 0);
  if (threadIdx.x == 0) {
    // No result is wanted, so these cost no round trip.
    const auto add = [](std::uint64_t& count, std::uint64_t amount) {
      atomicAdd(reinterpret_cast<unsigned long long*>(&count), amount);
    };
    add(fetch.counts->needed, needed);
    add(fetch.counts->missed, missed);
    add(fetch.counts->delegated, missed - uploads);
    add(fetch.counts->bytes, (uploads + prefetched) * fetch.pool.record_bytes);
  }
}

__global__ void __launch_bounds__(max_experts)
    fetch_experts_kernel(const __grid_constant__ Fetch fetch) {
  static_assert(max_experts == matvec_warps * warp_size);
  __shared__ Shared shared;
  const ExpertChoice& choice = fetch.choice;
  CacheState& state = *fetch.pool.state;
  const int number = threadIdx.x;
  shared.rows[number] = shared.last_tokens[number] = 0;
  __syncthreads();
  start_next_kernel();
  await_inputs();
  Expert expert{state.entries[number]};
  const uint32_t clock = state.clock;
  uint32_t credit = state.credit;
#pragma unroll 4
  for (int pair = threadIdx.x; pair < fetch.tokens * choice.used; pair += max_experts) {
    const int token = pair / choice.used;
    const int chosen = choice.expert(token, pair % choice.used);
    atomicAdd(&shared.rows[chosen], 1);
    atomicMax(&shared.last_tokens[chosen], token + 1);
  }
  shared.slots[number] = expert.entry.slot;
  __syncthreads();

  expert.age = clock - expert.entry.last_use;
  expert.rows = shared.rows[number];
  expert.prefetched = (fetch.prefetched[number / 32] >> number % 32 & 1) != 0;
  const bool few = expert.rows <= fetch.few_rows;
  expert.missing = expert.rows > 0 && (expert.entry.slot < 0 ||
                                       (fetch.forced_percent > 0 && few && is_forced_miss(fetch)));
  const int missed = __syncthreads_count(expert.missing);
  int uploads = 0;
  if (missed > 0) {
    credit += missed * (100 - fetch.delegation.percent);
    uploads = max(__syncthreads_count(expert.missing && !few), static_cast<int>(credit / 100));
    place_misses(fetch, uploads, expert, shared);
    if (uploads < missed && blockIdx.x < fetch.tokens) {
      post_request(fetch, shared);
    }
    for (int upload = 0; upload < uploads; ++upload) {
      copy_record(fetch.pool, shared.sources[upload], shared.targets[upload]);
    }
  }
  // With no misses, nothing that changes here matters to the other blocks.
  if (missed > 0 ? !arrived_last(state.arrivals, gridDim.x) : blockIdx.x != 0) {
    return;
  }

  write_places(fetch, shared);
  if (expert.rows > 0) {
    expert.entry.last_use = clock + shared.last_tokens[number];
  }
  state.entries[number] = expert.entry;
  if (number == 0) {
    state.clock = clock + fetch.tokens;
    state.credit = credit % 100;
  }
  add_to_tally(fetch, expert, missed, uploads);
}

}  // namespace

void fetch_experts(Stream& stream, const Hardware& hardware, const Fetch& fetch) {
  // These keep many times more bytes in flight than the bus needs.
  constexpr int most_blocks = 32;
  stream.launch(fetch_experts_kernel,
                {dim3(std::min(most_blocks, hardware.multiprocessors)), max_experts}, fetch);
}

}  // namespace kamerton::cuda
