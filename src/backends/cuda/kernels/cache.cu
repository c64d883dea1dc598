// Kernels that fill the cache from prompts, and that convert its pages to and from GGUF blocks.

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/head.cuh"

namespace kamerton::cuda {
namespace {

constexpr int threads = 128;

struct PrepareArguments {
  AttentionLayer layer;
  Step step;
  UnfinishedInput unfinished;
  std::byte* queries;
};

/// A block takes one role of one token, and a thread the same piece of several heads. Blocks past a
/// prompt's end clear the rest of its last page, so that attention can multiply whole pages.
template <int Width, bool Quantized>
__global__ void prepare_kernel(const __grid_constant__ PrepareArguments arguments) {
  constexpr int pieces = Width / 8;
  const AttentionLayer& layer = arguments.layer;
  const Step& step = arguments.step;
  const Sequence sequence = step.prompts.sequences[blockIdx.z];
  const int position = sequence.position + blockIdx.x;
  const bool padding = blockIdx.x >= sequence.rows;
  const int role = blockIdx.y;
  start_next_kernel();
  if (position >= round_up(sequence.position + sequence.rows, page_tokens) ||
      (padding && role == query_role)) {
    return;
  }
  const int row = sequence.first_row + blockIdx.x;
  const int piece = threadIdx.x % pieces;
  const int heads = role == query_role ? layer.heads : layer.kv_heads;
  const Cache& cache = role == key_role ? layer.keys : layer.values;
  const WeightFormat format = role == query_role ? WeightFormat::f16 : cache.format;
  const PageId page =
      role == query_role ? 0 : step.words[sequence.pages_offset + position / page_tokens];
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
          arguments.queries + query_offset<Width>(layer, step, head / layer.group(), row);
      at<uint4>(group, (head % layer.group() * pieces + piece) * 16) = stored;
    } else if (head < heads) {
      Sheet<Width, Quantized>(cache, page, head).store(position % page_tokens, piece, stored);
    }
  }
}

struct ConvertArguments {
  Cache cache;
  PageId page;
  int head_width;
  std::byte* portable;
  bool exporting;
};

/// Calls `pair(stored, portable)` with each 16-bit unit that a block of 32 has in both layouts.
/// Q4_0 differs by the order of its nibbles too, which `reorder_nibbles` sees to.
template <typename Function>
__device__ void pair_units(StoredPiece (&pieces)[4], std::uint16_t* row, int block, int head_width,
                           WeightFormat format, const Function& pair) {
  const auto unit = [&](int piece, int index) -> std::uint16_t& {
    return reinterpret_cast<std::uint16_t*>(&pieces[piece])[index];
  };
  if (format == WeightFormat::f16) {
    for (int i = 0; i < min(32, head_width - block * 32); ++i) {
      pair(unit(i / 8, i % 8), row[block * 32 + i]);
    }
  } else if (block * 32 < head_width) {
    const int units = format == WeightFormat::q8_0 ? 4 : 2;
    std::uint16_t* portable = row + block * (1 + 4 * units);
    pair(unit(0, 4), portable[0]);
    for (int i = 0; i < 4 * units; ++i) {
      pair(unit(i / units, i % units), portable[1 + i]);
    }
  }
}

/// A stored piece pairs elements i and i + 4 in a byte, and a GGUF block elements i and i + 16.
__device__ void reorder_nibbles(StoredPiece (&pieces)[4], bool exporting) {
  uint32_t words[4] = {};
  for (int run = 0; run < 8; ++run) {
    const int2 stored = {run / 2, run % 2 * 4};
    const int2 portable = {run % 4, run / 4 * 4};
    const int2 from = exporting ? stored : portable;
    const int2 to = exporting ? portable : stored;
    words[to.x] |= (pieces[from.x].x >> from.y & 0x0F0F0F0FU) << to.y;
  }
  for (int i = 0; i < 4; ++i) {
    pieces[i].x = words[i];
  }
}

/// A block takes one KV head, and a thread one token's block of 32.
template <int Width>
__global__ void convert_kernel(const ConvertArguments arguments) {
  const auto& [cache, page, head_width, portable, exporting] = arguments;
  const Sheet<Width, true> sheet(cache, page, blockIdx.x);
  const int token = threadIdx.x % page_tokens;
  const int block = threadIdx.x / page_tokens;
  const bool nibbles = cache.format == WeightFormat::q4_0;
  const int row_units =
      cache.format == WeightFormat::f16 ? head_width : head_width / 32 * (nibbles ? 9 : 17);
  auto* row =
      reinterpret_cast<std::uint16_t*>(portable) + (blockIdx.x * page_tokens + token) * row_units;

  StoredPiece pieces[4] = {};
  if (!exporting) {
    pair_units(pieces, row, block, head_width, cache.format,
               [](auto& to, auto from) { to = from; });
  }
  for (int i = 0; exporting && i < 4; ++i) {
    pieces[i] = sheet.load(token, block * 4 + i);
  }
  if (nibbles) {
    reorder_nibbles(pieces, exporting);
  }
  for (int i = 0; !exporting && i < 4; ++i) {
    sheet.store(token, block * 4 + i, pieces[i]);
  }
  if (exporting) {
    pair_units(pieces, row, block, head_width, cache.format,
               [](auto from, auto& to) { to = from; });
  }
}

void convert(Stream& stream, const AttentionLayer& layer, const ConvertArguments& arguments) {
  stream.fence();
  with_sheet_kind(layer, [&]<int Width, bool>() {
    stream.launch(convert_kernel<Width>, {dim3(layer.kv_heads), page_tokens * Width / 32},
                  arguments);
  });
}

}  // namespace

void prepare_prompts(Stream& stream, const AttentionLayer& layer, const Step& step,
                     const UnfinishedInput& unfinished, std::byte* queries) {
  const dim3 grid(step.prompts.most_rows + page_tokens - 1,
                  (layer.cross ? query_role : value_role) + 1, step.prompts.count);
  with_sheet_kind(layer, [&]<int Width, bool Quantized>() {
    stream.launch(prepare_kernel<Width, Quantized>, {grid, threads},
                  {layer, step, unfinished, queries});
  });
}

void export_cache_page(Stream& stream, const AttentionLayer& layer, const Cache& cache, PageId page,
                       std::byte* portable) {
  convert(stream, layer, {cache, page, layer.head_width, portable, true});
}

void import_cache_page(Stream& stream, const AttentionLayer& layer, const Cache& cache, PageId page,
                       std::byte* portable) {
  convert(stream, layer, {cache, page, layer.head_width, portable, false});
}

}  // namespace kamerton::cuda
