#pragma once

#include <cfloat>

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/head.cuh"

/// What the kernels that attend over prompts share.
namespace kamerton::cuda {

struct PromptArguments {
  AttentionLayer layer;
  DeviceBatch batch;
  const std::byte* queries;
};

/// A block's query rows: consecutive (token, head of the group) pairs of one KV head of one prompt.
/// The last rows have the most keys, so their blocks go first.
template <int Width, int Rows>
struct QueryTile {
  static dim3 grid(const AttentionLayer& layer, const DeviceBatch& batch) {
    return dim3(layer.kv_heads, divide_up(batch.prompts.most_rows * layer.group(), Rows),
                batch.prompts.count);
  }

  __device__ explicit QueryTile(const PromptArguments& arguments)
      : layer(arguments.layer),
        segment(arguments.batch.prompts.segments[blockIdx.z]),
        pages(arguments.batch.words + layer.page_table(segment)),
        last_seen(arguments.batch.last_seen + segment.first_row),
        first((gridDim.y - 1 - blockIdx.y) * Rows),
        rows(min(Rows, segment.rows * layer.group() - first)),
        batch_rows(arguments.batch.rows),
        queries(arguments.queries + first * (Width * 2) +
                query_offset<Width>(layer, arguments.batch, kv_head(), segment.first_row)) {}

  __device__ static int kv_head() { return blockIdx.x; }
  __device__ int token(int row) const { return (first + min(row, rows - 1)) / layer.group(); }
  /// The keys that a row sees.
  __device__ int last_key(int row) const {
    if (layer.media_both_ways) {
      return last_seen[token(row)];
    }
    return segment.position + (layer.cross ? -1 : min(token(row) + layer.ahead, segment.rows - 1));
  }
  __device__ int first_key(int row) const {
    return max(0, segment.position + token(row) - layer.window + 1);
  }

  /// Rows past the end repeat the last.
  __device__ const std::byte* query(int row) const {
    return queries + min(row, rows - 1) * (Width * 2);
  }

  const AttentionLayer& layer;
  PackedSegment segment;
  const PageId* pages;
  const std::int32_t* last_seen;  ///< Of the prompt's rows.
  int first;
  int rows;  ///< Not positive if the prompt is too short to need this block.
  int batch_rows;
  const std::byte* queries;
};

/// The bits of AttentionLayer::seen that a lane needs for its two rows of a 16-row fragment.
class SeenKeys {
 public:
  template <typename Tile>
  __device__ SeenKeys(const Tile& tile, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile.segment.first_row + tile.token(first_row + 8 * half + lane_index() / 4);
      words_[half] = 4 * row + lane_index() % 4;
    }
  }

  /// Comes well before `mask`, which hides its latency.
  template <typename Tile>
  __device__ void request(const Tile& tile, int page) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bits_[half] = tile.layer.seen[4 * page * tile.batch_rows + words_[half]];
    }
  }

  /// The scores start at that token of the page.
  template <int Groups>
  __device__ void mask(float (&scores)[Groups][4], int first_token) const {
#pragma unroll
    for (int i = 0; i < Groups * 4; ++i) {
      if ((bits_[i / 2 % 2] >> first_token / 4 & 1U << (i / 4 * 2 + i % 2)) == 0) {
        scores[i / 4][i % 4] = -INFINITY;
      }
    }
  }

 private:
  int words_[2];
  uint32_t bits_[2];
};

/// Calls `function.operator()<Width, Quantized, Marked>()`, where the last says whether the layer
/// has `seen`.
template <typename Function>
void with_prompt_kind(const AttentionLayer& layer, const Function& function) {
  if (layer.seen != nullptr) {
    with_narrow_sheet_kind(layer, [&]<int Width, bool Quantized>() {
      function.template operator()<Width, Quantized, true>();
    });
  } else {
    with_sheet_kind(layer, [&]<int Width, bool Quantized>() {
      function.template operator()<Width, Quantized, false>();
    });
  }
}

/// The running softmax of a 16-row fragment, of which a lane holds parts of two rows.
class RunningSoftmax {
 public:
  template <typename Tile>
  __device__ RunningSoftmax(const Tile& tile, int first_row)
      : row_(first_row + lane_index() / 4),
        last_keys_{tile.last_key(row_), tile.last_key(row_ + 8)} {}

  /// Hides the keys that each row does not see.
  template <typename Tile, int Groups>
  __device__ void mask(const Tile& tile, float (&scores)[Groups][4], int first_key) const {
    const int oldest[] = {last_keys_[0] - tile.first_key(row_),
                          last_keys_[1] - tile.first_key(row_ + 8)};
#pragma unroll
    for (int i = 0; i < Groups * 4; ++i) {
      const int age =
          last_keys_[i / 2 % 2] - first_key - lane_index() % 4 * 2 - (i / 4 * 8 + i % 2);
      if (static_cast<unsigned>(age) > static_cast<unsigned>(oldest[i / 2 % 2])) {
        scores[i / 4][i % 4] = -INFINITY;
      }
    }
  }

  /// Turns scores into weights. The sums so far must then be rescaled.
  template <int Groups>
  __device__ void weigh(float (&scores)[Groups][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = tops_[half];
#pragma unroll
      for (const auto& group : scores) {
        top = fmaxf(top, fmaxf(group[2 * half], group[2 * half + 1]));
      }
      top = lanes_max<4>(top);
      decays_[half] = fast_exp2(tops_[half] - top);
      tops_[half] = top;
      weights_[half] *= decays_[half];
#pragma unroll
      for (int i = 0; i < 2 * Groups; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(score - top);
        weights_[half] += score;
      }
    }
  }

  template <int Groups>
  __device__ void rescale(float (&sums)[Groups][4]) const {
#pragma unroll
    for (int i = 0; i < Groups * 4; ++i) {
      sums[i / 4][i % 4] *= decays_[i / 2 % 2];
    }
  }

  // Of the lane's upper (0) or lower (1) row. The whole warp must ask for a total.
  __device__ float decay(int half) const {
    return decays_[half];
  }
  __device__ float top(int half) const {
    return tops_[half];
  }
  __device__ float total(int half) const {
    return lanes_sum<4>(weights_[half]);
  }

  /// The weights of keys 16 * index onward, as a first operand.
  template <int Groups>
  __device__ static uint4 fragment(const float (&weights)[Groups][4], int index) {
    const float(&early)[4] = weights[2 * index];
    const float(&late)[4] = weights[2 * index + 1];
    return {pack_halves(early[0], early[1]), pack_halves(early[2], early[3]),
            pack_halves(late[0], late[1]), pack_halves(late[2], late[3])};
  }

  /// The sums are those of a head's columns from `skipped_columns` on.
  template <typename Tile, int Groups>
  __device__ void store(const Tile& tile, const float (&sums)[Groups][4],
                        int skipped_columns = 0) const {
    const AttentionLayer& layer = tile.layer;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + 8 * half;
      const float sum = total(half);
      if (row >= tile.rows) {
        continue;
      }
      const int head = tile.kv_head() * layer.group() + (tile.first + row) % layer.group();
      const std::size_t batch_row = tile.segment.first_row + tile.token(row);
      const float factor = output_factor(layer, batch_row, head, sum, tops_[half]);
      const int first_column = skipped_columns + lane_index() % 4 * 2;
      const int columns = layer.head_width - first_column;
      auto* output = reinterpret_cast<float2*>(
          layer.output + (batch_row * layer.heads + head) * layer.head_width + first_column);
      const auto* gates =
          reinterpret_cast<const float2*>(find_gates(layer, batch_row, head) + first_column);
      // A panel's gates are all requested before any is used.
      constexpr int panel = 8;
#pragma unroll
      for (int first = 0; first < Groups; first += panel) {
        float2 factors[panel];
#pragma unroll
        for (int i = 0; i < panel; ++i) {
          const bool gated = layer.gated && (first + i) * 8 < columns;
          factors[i] = gated ? __ldcg(gates + (first + i) * 4) : float2{};
        }
#pragma unroll
        for (int i = 0; i < panel; ++i) {
          const float(&own)[4] = sums[min(first + i, Groups - 1)];
          const float2 open = layer.gated
                                  ? float2{fast_sigmoid(factors[i].x), fast_sigmoid(factors[i].y)}
                                  : float2{1, 1};
          if ((first + i) * 8 < columns) {
            output[(first + i) * 4] = {own[2 * half] * (factor * open.x),
                                       own[2 * half + 1] * (factor * open.y)};
          }
        }
      }
    }
  }

 private:
  int row_;
  int last_keys_[2];
  float tops_[2] = {-FLT_MAX, -FLT_MAX};
  float weights_[2] = {};
  float decays_[2];
};

}  // namespace kamerton::cuda
