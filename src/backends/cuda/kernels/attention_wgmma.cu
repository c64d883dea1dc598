// Flash attention over prompts, on Hopper's warpgroup tensor cores.
//
// A sheet of halves is already in the layout that wgmma reads, so a producer thread keeps two rings
// full with one bulk copy for each page. Two consumer warpgroups hold 64 query rows each in
// registers. Each starts a page's scores together with the values of the page before, so that its
// softmax runs while the tensor cores are busy with those values and with the other warpgroup.

#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/softmax.cuh"

namespace kamerton::cuda {
namespace {

constexpr int consumer_warps = 8;
constexpr int rows = consumer_warps * 16;
constexpr int threads = 3 * warpgroup_size;
constexpr int stages = 4;
constexpr int slice_bytes = page_tokens * 128;

template <int Width>
constexpr int sheet_bytes = page_tokens* Width * 2;

template <int Width>
class Consumer {
 public:
  __device__ Consumer(const QueryTile<Width, rows>& tile, RingCursor& keys, RingCursor& values)
      : tile_(tile), keys_(keys), values_(values), softmax_(tile, warp_index() * 16) {
    const int row = warp_index() * 16 + lane_index() / 4;
    const std::byte* upper = tile.query(row) + lane_index() % 4 * 4;
    const std::byte* lower = tile.query(row + 8) + lane_index() % 4 * 4;
#pragma unroll
    for (int step = 0; step < Width / 16; ++step) {
      queries_[step] = {at<uint32_t>(upper, step * 32), at<uint32_t>(lower, step * 32),
                        at<uint32_t>(upper, step * 32 + 16), at<uint32_t>(lower, step * 32 + 16)};
    }
  }

  __device__ void run(int first_page, int pages) {
    const int row = warp_index() * 16;
    const int2 unmasked_pages = {divide_up(tile_.first_key(row + 15), page_tokens),
                                 (tile_.last_key(row) + 1) / page_tokens};
    start_scores();
    await_products<0>();
    weigh(first_page, unmasked_pages);
    pack_weights();
    for (int page = first_page + 1; page < pages; ++page) {
      start_scores();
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
  __device__ void start_scores() {
    keys_.await_filled();
    const std::uint64_t sheet = describe_swizzled(keys_.buffer());
    begin_products();
    start_product<false>(scores_, queries_[0], sheet);
#pragma unroll
    for (int step = 1; step < Width / 16; ++step) {
      start_product(scores_, queries_[step], sheet + (step / 4 * slice_bytes + step % 4 * 32) / 16);
    }
    commit_products();
  }

  __device__ void weigh(int page, int2 unmasked_pages) {
    pin(scores_);
    release(keys_.emptied());
    keys_.advance();
    if (page < unmasked_pages.x || page >= unmasked_pages.y) {
      softmax_.mask(scores_, page * page_tokens, tile_.layer.window);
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
  uint4 queries_[Width / 16];
  uint4 weights_[page_tokens / 16];
  float scores_[page_tokens / 8][4] = {};
  float sums_[Width / 8][4] = {};
};

template <int Width>
__global__ void __launch_bounds__(threads, 1)
    attend_kernel(const __grid_constant__ PromptArguments arguments) {
  constexpr int bytes = sheet_bytes<Width>;
  extern __shared__ __align__(1024) std::byte shared[];
  start_next_kernel();
  const QueryTile<Width, rows> tile(arguments);
  if (tile.rows <= 0) {
    return;
  }
  auto* barriers = &at<RingBarriers>(shared, 2 * stages * bytes);
  RingCursor keys(barriers[0], shared, stages, bytes);
  RingCursor values(barriers[1], shared + stages * bytes, stages, bytes);
  initialize_rings(barriers, 2, consumer_warps);
  const int first_page = tile.first_key(0) / page_tokens;
  const int pages = tile.last_key(tile.rows - 1) / page_tokens + 1;

  await_inputs();
  if (warp_index() >= consumer_warps) {
    give_up_registers<40>();
    for (int index = first_page; index < pages && threadIdx.x == consumer_warps * warp_size;
         ++index) {
      const PageId page = tile.pages[index];
      keys.fill(tile.layer.keys.sheet(page, tile.kv_head()), bytes);
      values.fill(tile.layer.values.sheet(page, tile.kv_head()), bytes);
    }
  } else {
    take_registers<232>();
    Consumer<Width>(tile, keys, values).run(first_page, pages);
  }
}

template <int Width>
void launch(Stream& stream, const PromptArguments& arguments) {
  const int shared_bytes = 2 * (stages * sheet_bytes<Width> + sizeof(RingBarriers));
  const dim3 grid = QueryTile<Width, rows>::grid(arguments.layer, arguments.batch);
  stream.launch(attend_kernel<Width>, {grid, threads, shared_bytes}, arguments);
}

}  // namespace

void attend_prompts_wgmma(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                          const std::byte* queries) {
  (layer.head_width <= 64 ? launch<64> : launch<128>)(stream, {layer, batch, queries});
}

}  // namespace kamerton::cuda
