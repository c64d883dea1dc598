// Latent attention over prompts, on Hopper's warpgroup tensor cores.
//
// A page's latents are its keys and its values, and three pages nearly fill shared memory: one is
// arriving, one is being scored, and one is being summed. The first warpgroup holds the block's 64
// queries, mostly in registers, and turns each page into weights. The other two each hold half of
// the sums. So the softmax runs while the tensor cores are busy with the page before.
//
// The last slice of a page is only ever scored, and last, so it needs just one buffer.

#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/latent_tile.cuh"

namespace kamerton::cuda {
namespace {

constexpr int rows = 64;
constexpr int threads = 3 * warpgroup_size;
constexpr int scoring_warps = 4;
constexpr int summing_warps = 8;
constexpr int stages = 3;
constexpr int sheet_bytes = page_tokens * latent_values * 2;
constexpr int slice_bytes = page_tokens * 128;
constexpr int steps = latent_width / 16;
constexpr int sheet_steps = latent_values / 16;
constexpr int held_steps = 28;  ///< Of the queries. The registers have no room for the rest.
constexpr int summed_columns = latent_values / 2;

using Tile = LatentTile<rows>;

/// What the first warpgroup hands to the others: once for each page, and once more with the factors
/// that turn the sums into means.
struct Handover {
  std::byte weights[rows * page_tokens * 2];  ///< Swizzled halves.
  float factors[rows];                        ///< For the sums so far.
};

struct Shared {
  std::byte sheets[stages][sheet_bytes];
  std::byte last_slice[slice_bytes];
  std::byte queries[rows * (steps - held_steps) * 32];
  Handover handover;
  RingBarriers sheet_barriers;
  RingBarriers slice_barriers;
  RingBarriers handover_barriers;

  __device__ RingCursor sheet_ring() { return {sheet_barriers, sheets[0], stages, sheet_bytes}; }
  __device__ RingCursor slice_ring() { return {slice_barriers, last_slice, 1, 0}; }
  __device__ RingCursor handover_ring() { return {handover_barriers, handover.weights, 1, 0}; }
};

/// This lane's upper row. Its lower one is eight further on.
__device__ int own_row() {
  return threadIdx.x % warpgroup_size / warp_size * 16 + lane_index() / 4;
}

__device__ void score_pages(const Tile& tile, int pages, Shared& shared) {
  const int first_row = warp_index() * 16;
  for (int index = lane_index(); index < 16 * 2 * (steps - held_steps); index += warp_size) {
    const int row = first_row + index % 16;
    copy_16_bytes(shared.queries + swizzled_index(row, index / 16) * 16,
                  tile.row(row) + held_steps * 32 + index / 16 * 16);
  }
  commit_copies();
  uint4 queries[held_steps];
#pragma unroll
  for (int step = 0; step < held_steps; ++step) {
    queries[step] = tile.queries(first_row, step);
  }
  await_copies<0>();
  publish_shared_writes();
  asm volatile("bar.sync 1, %0;" ::"n"(warpgroup_size) : "memory");

  RunningSoftmax softmax(tile, first_row);
  RingCursor sheets = shared.sheet_ring();
  RingCursor handover = shared.handover_ring();
  const auto hand_over = [&](float upper, float lower) {
    shared.handover.factors[own_row()] = upper;
    shared.handover.factors[own_row() + 8] = lower;
    publish_shared_writes();
    release(handover.filled());
    handover.advance();
  };

  const int unmasked_pages = (tile.last_key(first_row) + 1) / page_tokens;
  for (int page = 0; page < pages; ++page) {
    float scores[page_tokens / 8][4];
    sheets.await_filled();
    const std::uint64_t sheet = describe_swizzled(sheets.buffer());
    sheets.advance();
    begin_products();
    start_product<false>(scores, queries[0], sheet);
#pragma unroll
    for (int step = 1; step < held_steps; ++step) {
      start_product(scores, queries[step], sheet + step_offset(step));
    }
#pragma unroll
    for (int step = held_steps; step < steps; ++step) {
      if (step == sheet_steps) {
        shared.slice_barriers.filled[0].wait(page % 2);
        begin_products();
      }
      start_product(scores, describe_swizzled(shared.queries) + step_offset(step - held_steps),
                    step < sheet_steps
                        ? sheet + step_offset(step)
                        : describe_swizzled(shared.last_slice) + step_offset(step - sheet_steps));
    }
    commit_products();
    await_products<0>();
    pin(scores);
    if (page >= unmasked_pages) {
      softmax.mask(tile, scores, page * page_tokens);
    }
    softmax.weigh(scores);

    handover.await_emptied();
#pragma unroll
    for (int i = 0; i < page_tokens / 4; ++i) {
      const int place = swizzled_index(own_row(), i / 2) * 16 + i % 2 * 8 * 128;
      at<uint32_t>(shared.handover.weights, place + lane_index() % 4 * 4) =
          pack_halves(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    }
    hand_over(softmax.decay(0), softmax.decay(1));
  }
  handover.await_emptied();
  hand_over(__fdividef(1, softmax.total(0)), __fdividef(1, softmax.total(1)));
}

/// The last thread also refills each sheet once both warpgroups have summed it, and the last slice
/// once it has been scored.
__device__ void sum_pages(const Tile& tile, const Cache& cache, int pages, Shared& shared) {
  const int first_column = (warp_index() / 4 - 1) * summed_columns;
  RingCursor sheets = shared.sheet_ring();
  RingCursor handover = shared.handover_ring();
  const auto refill = [&](int page) {
    if (threadIdx.x == threads - 1 && page < pages) {
      const std::byte* source = cache.sheet(tile.pages[page]);
      handover.await_emptied();
      sheets.copy(source, sheet_bytes);
    }
    __syncwarp();
    sheets.advance();
  };
  const auto refill_slice = [&](int page) {
    if (threadIdx.x == threads - 1 && page < pages) {
      shared.slice_ring().copy(cache.sheet(tile.pages[page]) + sheet_bytes, slice_bytes);
    }
    __syncwarp();
  };
  refill_slice(0);
  for (int page = 0; page < stages; ++page) {
    refill(page);
  }

  float sums[summed_columns / 8][4] = {};
  for (int page = 0;; ++page) {
    handover.await_filled();
    const float factors[] = {shared.handover.factors[own_row()],
                             shared.handover.factors[own_row() + 8]};
#pragma unroll
    for (int i = 0; i < summed_columns / 2; ++i) {
      sums[i / 4][i % 4] *= factors[i / 2 % 2];
    }
    if (page == pages) {
      break;
    }
    pin(sums);
    const std::uint64_t weights = describe_swizzled(shared.handover.weights);
    const std::uint64_t values =
        describe_swizzled(sheets.buffer() + first_column * page_tokens * 2);
    begin_products();
#pragma unroll
    for (int step = 0; step < page_tokens / 16; ++step) {
      start_transposed_product(sums, weights + step_offset(step), values + step * 16 * 128 / 16);
    }
    commit_products();
    refill_slice(page + 1);
    await_products<0>();
    pin(sums);
    release(handover.emptied());
    handover.advance();
    refill(page + stages);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (const int row = own_row() + 8 * half; row < tile.rows) {
      std::byte* mean = tile.row(row) + first_column * 2 + lane_index() % 4 * 4;
#pragma unroll
      for (int group = 0; group < summed_columns / 8; ++group) {
        at<uint32_t>(mean, group * 16) =
            pack_halves(sums[group][2 * half], sums[group][2 * half + 1]);
      }
    }
  }
}

__global__ void __launch_bounds__(threads, 1)
    attend_wgmma_kernel(const __grid_constant__ LatentArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  Shared& shared = at<Shared>(memory, 0);
  start_next_kernel();
  const Tile tile(arguments);
  if (tile.rows <= 0) {
    return;
  }
  if (threadIdx.x == 0) {
    shared.sheet_barriers.initialize(1, summing_warps);
    shared.slice_barriers.initialize(1, summing_warps);
  }
  initialize_rings(&shared.handover_barriers, 1, summing_warps, scoring_warps);
  const int pages = tile.last_key(tile.rows - 1) / page_tokens + 1;

  await_inputs();
  if (warp_index() < scoring_warps) {
    take_registers<184>();
    score_pages(tile, pages, shared);
  } else {
    give_up_registers<160>();
    sum_pages(tile, arguments.cache, pages, shared);
  }
}

}  // namespace

void attend_latent_prompts_wgmma(Stream& stream, const LatentLayer& layer, const DeviceBatch& batch,
                                 std::byte* rows) {
  const LatentArguments arguments = Tile::arguments(layer, batch, batch.prompts, rows);
  stream.launch(attend_wgmma_kernel,
                {dim3(arguments.tiles, batch.prompts.count), threads, sizeof(Shared)}, arguments);
}

}  // namespace kamerton::cuda
