// Flash attention over prompts, on the tensor cores of every card.
//
// A block's rows are (token, head) pairs that share a KV head, so grouped heads read their keys
// once. Each warp owns whole rows and keeps their scores and sums in registers. Keys and values
// have one buffer each: values arrive while keys are multiplied, and the next keys while values
// are. That takes 64 KiB, which Turing has. Quantised ones arrive in registers, and are decoded
// into the same buffers.
//
// Two warps share the rows of a wide head. Both compute the scores, and each sums half the values.

#include "backends/cuda/kernels/softmax.cuh"

namespace kamerton::cuda {
namespace {

constexpr int warps = 4;
constexpr int threads = warps * warp_size;

template <int Width>
struct Config {
  static constexpr int fragments = Width <= 128 ? 2 : 1;  ///< Of 16 rows, for each warp.
  static constexpr int parts = warps_per_head(Width);
  static constexpr int rows = warps / parts * fragments * 16;
  static constexpr int keys = Width <= 128 ? page_tokens : page_tokens * 128 / Width;
  static constexpr int query_bytes = rows * Width * 2;
  static constexpr int key_bytes = keys * Width * 2;
  static constexpr int shared_bytes = query_bytes + 2 * key_bytes;
  static_assert(shared_bytes <= least_block_shared_bytes);
};

template <int Width, int Fragments, int Groups>
__device__ void multiply_keys(float (&scores)[Fragments][Groups][4], const std::byte* queries,
                              int first_row, const std::byte* keys) {
#pragma unroll
  for (int piece = 0; piece < Width / 8; piece += 2) {
    uint4 rows[Fragments];
#pragma unroll
    for (int i = 0; i < Fragments; ++i) {
      rows[i] =
          load_matrices(matrix_row<Config<Width>::rows, true>(queries, first_row + i * 16, piece));
    }
#pragma unroll
    for (int group = 0; group < Groups; group += 2) {
      const uint4 columns = load_matrices(matrix_row<Groups * 8, false>(keys, group * 8, piece));
#pragma unroll
      for (int i = 0; i < Fragments; ++i) {
        multiply_halves(scores[i][group], rows[i], columns.x, columns.y);
        multiply_halves(scores[i][group + 1], rows[i], columns.z, columns.w);
      }
    }
  }
}

template <int Pieces, int Fragments, int Groups>
__device__ void multiply_values(float (&sums)[Fragments][Pieces][4],
                                const float (&weights)[Fragments][Groups][4],
                                const std::byte* values) {
#pragma unroll
  for (int index = 0; index < Groups / 2; ++index) {
#pragma unroll
    for (int piece = 0; piece < Pieces; piece += 2) {
      const uint4 columns =
          load_matrices_transposed(matrix_row<Groups * 8, true>(values, index * 16, piece));
#pragma unroll
      for (int i = 0; i < Fragments; ++i) {
        const uint4 rows = RunningSoftmax::fragment(weights[i], index);
        multiply_halves(sums[i][piece], rows, columns.x, columns.y);
        multiply_halves(sums[i][piece + 1], rows, columns.z, columns.w);
      }
    }
  }
}

template <int Width, bool Quantized, bool Marked>
__global__ void __launch_bounds__(threads, 2)
    attend_kernel(const __grid_constant__ PromptArguments arguments) {
  using Shape = Config<Width>;
  constexpr int fragments = Shape::fragments;
  extern __shared__ __align__(16) std::byte shared[];
  std::byte* keys = shared + Shape::query_bytes;
  std::byte* values = keys + Shape::key_bytes;
  start_next_kernel();
  const QueryTile<Width, Shape::rows> tile(arguments);
  if (tile.rows <= 0) {
    return;
  }
  SheetDecoder<Width, Shape::keys, threads> decoder;
  const auto request = [&](const Cache& cache, std::byte* buffer, int first_key) {
    const Sheet<Width, Quantized> sheet(cache, tile.pages[first_key / page_tokens], tile.kv_head());
    if (sheet.holds_halves()) {
      sheet.template request_halves<Shape::keys, threads>(buffer, first_key % page_tokens);
    } else if constexpr (Quantized) {
      decoder.fetch(sheet, first_key % page_tokens);
    }
    commit_copies();
  };
  const auto receive = [&](const Cache& cache, std::byte* buffer) {
    if (Quantized && cache.format != WeightFormat::f16) {
      decoder.store(buffer, cache.format);
    }
    await_copies<0>();
    __syncthreads();
  };
  const int first_row = warp_index() / Shape::parts * fragments * 16;
  const int part = warp_index() % Shape::parts;
  const int start = tile.first_key(0) / Shape::keys * Shape::keys;
  const int last_key = tile.last_key(tile.rows - 1);
  const int2 seen_by_all = {tile.first_key(tile.rows - 1), tile.last_key(0)};
  RunningSoftmax softmax[2] = {{tile, first_row}, {tile, first_row + 16}};
  SeenKeys seen[2] = {{tile, first_row}, {tile, first_row + 16}};
  float sums[fragments][Width / Shape::parts / 8][4] = {};

  await_inputs();
  for (int index = threadIdx.x; index < Shape::rows * Width / 8; index += threads) {
    const int row = index / (Width / 8);
    const int piece = index % (Width / 8);
    copy_16_bytes(shared + swizzled_index(row, piece, Shape::rows) * 16,
                  tile.query(row) + piece * 16);
  }
  request(tile.layer.keys, keys, start);
  for (int first_key = start; first_key <= last_key; first_key += Shape::keys) {
#pragma unroll
    for (int i = 0; Marked && i < fragments; ++i) {
      seen[i].request(tile, first_key / page_tokens);
    }
    receive(tile.layer.keys, keys);
    request(tile.layer.values, values, first_key);
    float scores[fragments][Shape::keys / 8][4] = {};
    multiply_keys<Width>(scores, shared, first_row, keys);

    receive(tile.layer.values, values);
    if (first_key + Shape::keys <= last_key) {
      request(tile.layer.keys, keys, first_key + Shape::keys);
    }
#pragma unroll
    for (int i = 0; i < fragments; ++i) {
      if constexpr (Marked) {
        seen[i].mask(scores[i], first_key % page_tokens);
      } else if (first_key < seen_by_all.x || first_key + Shape::keys - 1 > seen_by_all.y) {
        softmax[i].mask(tile, scores[i], first_key);
      }
      softmax[i].weigh(scores[i]);
      softmax[i].rescale(sums[i]);
    }
    multiply_values(sums, scores, values + part * (Shape::key_bytes / Shape::parts));
  }
#pragma unroll
  for (int i = 0; i < fragments; ++i) {
    softmax[i].store(tile, sums[i], part * (Width / Shape::parts));
  }
}

struct MarkArguments {
  AttentionLayer layer;
  DeviceBatch batch;
  int pages;
};

/// A block takes a row.
__global__ void mark_kernel(const __grid_constant__ MarkArguments arguments) {
  __shared__ uint2 bits[max_marked_tokens / page_tokens];
  const AttentionLayer& layer = arguments.layer;
  const PackedSegment segment = arguments.batch.prompts.segments[blockIdx.y];
  start_next_kernel();
  if (blockIdx.x >= segment.rows) {
    return;
  }
  const int row = segment.first_row + blockIdx.x;
  const int position = segment.position + blockIdx.x;
  for (int page = threadIdx.x; page < arguments.pages; page += threads) {
    bits[page] = {};
  }
  __syncthreads();
  await_inputs();
  const int keys = position + 1 - layer.unchosen(position + 1);
  for (int index = threadIdx.x; index * layer.span_tokens < keys; index += threads) {
    const int first = find_span(layer, row, position, index);
    for (int key = first; key < min(first + layer.span_tokens, position + 1); ++key) {
      const int token = key % page_tokens;
      const int bit = token % 8 / 2 * 16 + token / 8 * 2 + token % 2;
      uint2& words = bits[key / page_tokens];
      atomicOr(bit < 32 ? &words.x : &words.y, 1U << bit % 32);
    }
  }
  __syncthreads();
  for (int page = threadIdx.x; page < arguments.pages; page += threads) {
    reinterpret_cast<uint2*>(layer.seen)[page * arguments.batch.rows + row] = bits[page];
  }
}

}  // namespace

void mark_seen_keys(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                    int pages) {
  stream.launch(mark_kernel, {dim3(batch.prompts.most_rows, batch.prompts.count), threads},
                {layer, batch, pages});
}

void attend_prompts(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                    const std::byte* queries) {
  with_prompt_kind(layer, [&]<int Width, bool Quantized, bool Marked>() {
    using Shape = Config<Width>;
    const LaunchShape shape{QueryTile<Width, Shape::rows>::grid(layer, batch), threads,
                            Shape::shared_bytes};
    stream.launch(attend_kernel<Width, Quantized, Marked>, shape, {layer, batch, queries});
  });
}

}  // namespace kamerton::cuda
