// The kernel that fills the cache, and prepares the queries, for prompts.

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/head.cuh"

namespace kamerton::cuda {
namespace {

constexpr int threads = 128;

struct PrepareArguments {
  AttentionLayer layer;
  DeviceBatch batch;
  UnfinishedInput unfinished;
  std::byte* queries;
  bool holds_places;  ///< Then the grid is one row: the roles of one token, and spare blocks.
};

/// A block takes one role of one token, and a thread the same piece of several heads. Blocks past a
/// prompt's end clear the rest of its last page, so that attention can multiply whole pages.
/// Decode has none: the rest of its page may be the next row's.
template <int Width, bool Quantized>
__global__ void prepare_kernel(const __grid_constant__ PrepareArguments arguments) {
  constexpr int pieces = Width / 8;
  const AttentionLayer& layer = arguments.layer;
  const DeviceBatch& batch = arguments.batch;
  const PackedSegment segment = batch.prompts.segments[blockIdx.z];
  const int token = arguments.holds_places ? 0 : blockIdx.x;
  const int role = arguments.holds_places ? blockIdx.x : blockIdx.y;
  const int position = segment.position + token;
  const bool padding = token >= segment.rows;
  start_next_kernel();
  // The kernel for single rows prepares their queries itself.
  const bool has_query = !padding && (segment.rows > 1 || layer.cross);
  if (position >= round_up(segment.position + segment.rows, page_tokens) || role > value_role ||
      (role == query_role && !has_query)) {
    if (arguments.holds_places) {
      await_inputs();
    }
    return;
  }
  const int row = segment.first_row + token;
  const int piece = threadIdx.x % pieces;
  const int heads = role == query_role ? layer.heads : layer.kv_heads;
  const Cache& cache = role == key_role ? layer.keys : layer.values;
  const WeightFormat format = role == query_role ? WeightFormat::f16 : cache.format;
  const PageId page =
      role == query_role ? 0 : batch.words[layer.page_table(segment) + position / page_tokens];
  const PieceTransform<Width> transform(layer, role, piece, position,
                                        {batch.places + (padding ? 0 : row), batch.rows});

  await_inputs();
  for (int first = 0; first < heads; first += threads / pieces) {
    const int head = first + threadIdx.x / pieces;
    StoredPiece stored{};
    if (!padding) {
      const int own_head = min(head, heads - 1);
      const float* input = find_head(layer, row, role, own_head);
      const float* scales = arguments.unfinished.token_scales;
      const float* bias = arguments.unfinished.biases[role];
      stored = encode<Quantized>(
          scales == nullptr
              ? transform.apply(input)
              : transform.apply(input, scales[row],
                                bias != nullptr ? bias + own_head * layer.head_width : nullptr),
          format);
    }
    if (head < heads && role == query_role) {
      std::byte* group =
          arguments.queries + query_offset<Width>(layer, batch, head / layer.group(), row);
      at<uint4>(group, (head % layer.group() * pieces + piece) * 16) = stored;
    } else if (head < heads) {
      Sheet<Width, Quantized>(cache, page, head).store(position % page_tokens, piece, stored);
    }
  }
}

}  // namespace

void prepare_prompts(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                     const UnfinishedInput& unfinished, std::byte* queries,
                     const Hardware* shared_hardware) {
  const dim3 grid(batch.decodes ? 1 : batch.prompts.most_rows + page_tokens - 1,
                  (layer.stores_keys() ? value_role : query_role) + 1, batch.prompts.count);
  with_sheet_kind(layer, [&]<int Width, bool Quantized>() {
    LaunchShape shape{shared_hardware != nullptr ? dim3(value_role + 1) : grid, threads};
    if (shared_hardware != nullptr) {
      take_half_of_each(*shared_hardware, shape,
                        warps_per_head(Width) > 1 ? pair_exchange_bytes : 0);
    }
    stream.launch(prepare_kernel<Width, Quantized>, shape,
                  {layer, batch, unfinished, queries, shared_hardware != nullptr});
  });
}

}  // namespace kamerton::cuda
