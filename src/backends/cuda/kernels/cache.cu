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
  const int position = segment.position + blockIdx.x;
  const bool padding = blockIdx.x >= segment.rows;
  const int role = blockIdx.y;
  start_next_kernel();
  if (position >= round_up(segment.position + segment.rows, page_tokens) ||
      // The kernel for single rows prepares their queries itself.
      ((padding || (segment.rows == 1 && !layer.cross)) && role == query_role)) {
    return;
  }
  const int row = segment.first_row + blockIdx.x;
  const int piece = threadIdx.x % pieces;
  const int heads = role == query_role ? layer.heads : layer.kv_heads;
  const Cache& cache = role == key_role ? layer.keys : layer.values;
  const WeightFormat format = role == query_role ? WeightFormat::f16 : cache.format;
  const PageId page =
      role == query_role ? 0 : batch.words[layer.page_table(segment) + position / page_tokens];
  const PieceTransform<Width> transform(layer, role, piece, position);

  await_inputs();
  for (int first = 0; first < heads; first += threads / pieces) {
    const int head = first + threadIdx.x / pieces;
    StoredPiece stored{};
    if (!padding) {
      const int own_head = min(head, heads - 1);
      const float* input = find_head(layer, row, role, own_head);
      Piece values = Piece::load(input, piece * 8, layer.head_width);
      if (const float* scales = arguments.unfinished.token_scales; scales != nullptr) {
        const float* bias = arguments.unfinished.biases[role];
        values.finish(scales[row], bias != nullptr ? bias + own_head * layer.head_width : nullptr,
                      piece * 8, layer.head_width);
      }
      stored = encode<Quantized>(transform.apply(input, values), format);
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
                     const UnfinishedInput& unfinished, std::byte* queries) {
  const dim3 grid(batch.decodes ? 1 : batch.prompts.most_rows + page_tokens - 1,
                  (layer.stores_keys() ? value_role : query_role) + 1, batch.prompts.count);
  with_sheet_kind(layer, [&]<int Width, bool Quantized>() {
    stream.launch(prepare_kernel<Width, Quantized>, {grid, threads},
                  {layer, batch, unfinished, queries});
  });
}

}  // namespace kamerton::cuda
