// Flash attention over prompts, on Hopper's warpgroup tensor cores.
//
// A sheet of halves is already in the layout that wgmma reads, so a producer thread keeps two rings
// full with one bulk copy for each page. For a quantised cache, its whole warpgroup decodes the
// sheets instead. Two consumer warpgroups hold 64 query rows each. Each starts a page's scores
// together with the values of the page before, so that its softmax runs while the tensor cores are
// busy with those values and with the other warpgroup.

#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/softmax.cuh"

namespace kamerton::cuda {
namespace {

constexpr int consumer_warps = 8;
constexpr int rows = consumer_warps * 16;
constexpr int threads = 3 * warpgroup_size;
/// Most vision towers have heads of 72.
constexpr int tower_columns = 80;
constexpr int producer_warps = warpgroup_size / warp_size;

template <int Width>
struct Config {
  /// Beside the sums of the widest heads, the registers have no room for the queries.
  static constexpr bool shared_queries = Width > 128;
  static constexpr int stages = shared_queries ? 2 : 4;
  static constexpr int sheet_bytes = page_tokens * Width * 2;
  static constexpr int ring_bytes = stages * sheet_bytes;
  /// Shared memory holds the two rings, any queries, and the barriers.
  static constexpr int barriers = 2 * ring_bytes + (shared_queries ? rows * Width * 2 : 0);
};

/// A warp's queries, as wgmma's first operand for each step.
template <int Width, bool Shared = Config<Width>::shared_queries>
class Queries {
 public:
  __device__ Queries(const QueryTile<Width, rows>& tile, std::byte* /*shared*/) {
    const int row = warp_index() * 16 + lane_index() / 4;
    const std::byte* upper = tile.query(row) + lane_index() % 4 * 4;
    const std::byte* lower = tile.query(row + 8) + lane_index() % 4 * 4;
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
      steps_[step] = {at<uint32_t>(upper, step * 32), at<uint32_t>(lower, step * 32),
                      at<uint32_t>(upper, step * 32 + 16), at<uint32_t>(lower, step * 32 + 16)};
    }
  }

  __device__ const uint4& operator[](int step) const {
    return steps_[step];
  }

 private:
  uint4 steps_[Width / 16];
};

/// Each warpgroup lays its rows out as a sheet.
template <int Width>
class Queries<Width, true> {
 public:
  __device__ Queries(const QueryTile<Width, rows>& tile, std::byte* shared) {
    const int warpgroup = warp_index() / 4;
    std::byte* sheet = shared + warpgroup * Config<Width>::sheet_bytes;
    for (int index = threadIdx.x % warpgroup_size; index < page_tokens * Width / 8;
         index += warpgroup_size) {
      const int row = index / (Width / 8);
      const int piece = index % (Width / 8);
      copy_16_bytes(sheet + swizzled_index(row, piece) * 16,
                    tile.query(warpgroup * page_tokens + row) + piece * 16);
    }
    commit_copies();
    await_copies<0>();
    publish_shared_writes();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(warpgroup_size) : "memory");
    sheet_ = describe_swizzled(sheet);
  }

  __device__ std::uint64_t operator[](int step) const { return sheet_ + step_offset(step); }

 private:
  std::uint64_t sheet_;
};

/// It multiplies only a head's first `Columns`, since the rest are padding.
template <int Width, bool Marked, int Columns>
class Consumer {
 public:
  __device__ Consumer(const QueryTile<Width, rows>& tile, RingCursor& keys, RingCursor& values,
                      std::byte* queries)
      : tile_(tile),
        keys_(keys),
        values_(values),
        softmax_(tile, warp_index() * 16),
        seen_(tile, warp_index() * 16),
        queries_(tile, queries) {}

  __device__ void run(int first_page, int pages) {
    const int row = warp_index() * 16;
    const int2 unmasked_pages = {divide_up(tile_.first_key(row + 15), page_tokens),
                                 (tile_.last_key(row) + 1) / page_tokens};
    start_scores(first_page);
    await_products<0>();
    weigh(first_page, unmasked_pages);
    pack_weights();
    for (int page = first_page + 1; page < pages; ++page) {
      start_scores(page);
      start_values();
      await_products<1>();
      weigh(page, unmasked_pages);
      finish_values();
      pack_weights();
    }
    start_values();
    finish_values();
    softmax_.store(tile_, sums_);
  }

 private:
  __device__ void start_scores(int page) {
    if constexpr (Marked) {
      seen_.request(tile_, page);
    }
    keys_.await_filled();
    const std::uint64_t sheet = describe_swizzled(keys_.buffer());
    begin_products();
    start_product<false>(scores_, queries_[0], sheet);
#pragma unroll
    for (int step = 1; step < Columns / 16; ++step) {
      start_product(scores_, queries_[step], sheet + step_offset(step));
    }
    commit_products();
  }

  __device__ void weigh(int page, int2 unmasked_pages) {
    pin(scores_);
    release(keys_.emptied());
    keys_.advance();
    if constexpr (Marked) {
      seen_.mask(scores_, 0);
    } else if (page < unmasked_pages.x || page >= unmasked_pages.y) {
      softmax_.mask(tile_, scores_, page * page_tokens);
    }
    softmax_.weigh(scores_);
  }

  __device__ void pack_weights() {
#pragma unroll
    for (int step = 0; step < page_tokens / 16; ++step) {
      weights_[step] = RunningSoftmax::fragment(scores_, step);
    }
  }

  __device__ void start_values() {
    softmax_.rescale(sums_);
    pin(sums_);
    values_.await_filled();
    const std::uint64_t sheet = describe_swizzled(values_.buffer());
    begin_products();
#pragma unroll
    for (int step = 0; step < page_tokens / 16; ++step) {
      start_product<true, true>(sums_, weights_[step], sheet + step * 16 * 128 / 16);
    }
    commit_products();
  }

  __device__ void finish_values() {
    await_products<0>();
    pin(sums_);
    release(values_.emptied());
    values_.advance();
  }

  const QueryTile<Width, rows>& tile_;
  RingCursor& keys_;
  RingCursor& values_;
  RunningSoftmax softmax_;
  SeenKeys seen_;
  Queries<Width> queries_;
  uint4 weights_[page_tokens / 16];
  float scores_[page_tokens / 8][4] = {};
  float sums_[Columns / 8][4] = {};
};

/// Fills the rings in the order of their use: a page's keys, then the values of the page before.
template <int Width>
__device__ void copy_sheets(const QueryTile<Width, rows>& tile, RingCursor& keys,
                            RingCursor& values, int first_page, int pages) {
  constexpr int bytes = Config<Width>::sheet_bytes;
  for (int index = first_page; index <= pages; ++index) {
    if (index < pages) {
      keys.fill(tile.layer.keys.sheet(tile.pages[index], tile.kv_head()), bytes);
    }
    if (index > first_page) {
      values.fill(tile.layer.values.sheet(tile.pages[index - 1], tile.kv_head()), bytes);
    }
  }
}

/// The same for a quantised cache. As each half of a sheet leaves the registers, that half of the
/// next sheet is requested into them.
template <int Width>
__device__ void decode_sheets(const QueryTile<Width, rows>& tile, RingCursor& keys,
                              RingCursor& values, int first_page, int pages) {
  constexpr int parts = 2;
  SheetDecoder<Width, page_tokens, warpgroup_size, parts> decoders[parts];
  const auto page = [&](int index) { return tile.pages[min(max(index, first_page), pages - 1)]; };
  const auto fetch = [&](const Cache& cache, PageId id, int part) {
    if (cache.format != WeightFormat::f16) {
      decoders[part].fetch({cache, id, tile.kv_head()}, 0, part);
    }
  };
  const auto turn = [&](RingCursor& ring, const Cache& cache, int index, const Cache& next,
                        int next_index) {
    const bool exists = index >= first_page && index < pages;
    const bool decodes = exists && cache.format != WeightFormat::f16;
    const PageId next_page = page(next_index);
    if (exists) {
      ring.await_emptied();
    }
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      if (decodes) {
        decoders[part].store(ring.buffer(), cache.format, part);
      }
      fetch(next, next_page, part);
    }
    if (decodes) {
      publish_shared_writes();
      release(ring.filled());
    } else if (exists && lane_index() == 0) {
      constexpr int share = Config<Width>::sheet_bytes / producer_warps;
      ring.copy(cache.sheet(page(index), tile.kv_head()), share,
                threadIdx.x % warpgroup_size / warp_size * share);
    }
    if (exists) {
      ring.advance();
    }
  };
#pragma unroll
  for (int part = 0; part < parts; ++part) {
    fetch(tile.layer.keys, page(first_page), part);
  }
#pragma unroll 1
  for (int index = first_page; index <= pages; ++index) {
    turn(keys, tile.layer.keys, index, tile.layer.values, index - 1);
    turn(values, tile.layer.values, index - 1, tile.layer.keys, index + 1);
  }
}

template <int Width, bool Quantized, bool Marked, int Columns = Width>
__global__ void __launch_bounds__(threads, 1)
    attend_wgmma_kernel(const __grid_constant__ PromptArguments arguments) {
  using Shape = Config<Width>;
  extern __shared__ __align__(1024) std::byte shared[];
  start_next_kernel();
  const QueryTile<Width, rows> tile(arguments);
  if (tile.rows <= 0) {
    return;
  }
  auto* barriers = &at<RingBarriers>(shared, Shape::barriers);
  RingCursor keys(barriers[0], shared, Shape::stages, Shape::sheet_bytes);
  RingCursor values(barriers[1], shared + Shape::ring_bytes, Shape::stages, Shape::sheet_bytes);
  initialize_rings(barriers, 2, consumer_warps, Quantized ? producer_warps : 1);
  const int first_page = tile.first_key(0) / page_tokens;
  const int pages = tile.last_key(tile.rows - 1) / page_tokens + 1;

  await_inputs();
  if (warp_index() >= consumer_warps) {
    give_up_registers<Quantized ? 88 : 40>();
    if constexpr (Quantized) {
      decode_sheets(tile, keys, values, first_page, pages);
    } else if (threadIdx.x == consumer_warps * warp_size) {
      copy_sheets(tile, keys, values, first_page, pages);
    }
  } else {
    take_registers<Quantized ? 208 : 232>();
    Consumer<Width, Marked, Columns>(tile, keys, values, shared + 2 * Shape::ring_bytes)
        .run(first_page, pages);
  }
}

}  // namespace

void attend_prompts_wgmma(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                          const std::byte* queries) {
  with_prompt_kind(layer, [&]<int Width, bool Quantized, bool Marked>() {
    if constexpr (warps_per_head(Width) > 1) {
      attend_prompts(stream, layer, batch, queries);
    } else {
      const LaunchShape shape{QueryTile<Width, rows>::grid(layer, batch), threads,
                              Config<Width>::barriers + 2 * int{sizeof(RingBarriers)}};
      auto* kernel = attend_wgmma_kernel<Width, Quantized, Marked>;
      if constexpr (Width == 128 && !Quantized && !Marked) {
        if (layer.head_width <= tower_columns) {
          kernel = attend_wgmma_kernel<Width, false, false, tower_columns>;
        }
      }
      stream.launch(kernel, shape, {layer, batch, queries});
    }
  });
}

}  // namespace kamerton::cuda
