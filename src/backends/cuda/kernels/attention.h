#pragma once

#include <array>
#include <cstdint>

#include "backends/cuda/kernels/step.h"
#include "formats/quant/weight_format.h"
#include "program/ops.h"

/// The kernels behind Attention.
namespace kamerton::cuda {

inline constexpr int max_head_width = 256;

/// Heads are padded with zeros to a width that the kernels are compiled for.
constexpr int padded_head_width(int width) {
  return width <= 64 ? 64 : width <= 128 ? 128 : max_head_width;
}

/// The keys or the values of one Attention op: [page][KV head] of the sheets in cache.cuh.
struct Cache {
  std::byte* data = nullptr;
  WeightFormat format = WeightFormat::f16;
  int sheet_bytes = 0;
  int page_bytes = 0;

  [[nodiscard]] constexpr std::byte* sheet(PageId page, int kv_head = 0) const {
    return data + static_cast<std::size_t>(page) * page_bytes + kv_head * sheet_bytes;
  }
};

/// A head's norm weights, RoPE and score scale, folded into two factors for each element d:
/// x[d] * own[d] * cos + x[partner of d] * partner[d] * sin, times the RMS factor if normalised.
struct HeadTransform {
  const float* own = nullptr;
  const float* partner = nullptr;
  bool normalized = false;
  float epsilon = 0;
};

enum HeadRole : int { query_role, key_role, value_role };

struct AttentionLayer {
  const float* input = nullptr;
  float* output = nullptr;
  int heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  HeadTransform query;  ///< Also scales for a base-2 softmax.
  HeadTransform key;
  /// Each element's angle per position in 2^-32 turns, so that overflow does the range reduction.
  const std::uint32_t* turns = nullptr;
  RopePairing pairing = RopePairing::adjacent;
  int pairs = 0;
  int window = 0;  ///< Never 0: with no window, it is longer than any sequence.
  bool bidirectional = false;
  bool gated = false;
  /// The input is queries alone, and a sequence's position is the number of keys that it sees.
  bool cross = false;
  Cache keys;
  Cache values;

  [[nodiscard]] constexpr int group() const { return heads / kv_heads; }
  [[nodiscard]] constexpr bool quantized() const {
    return keys.format != WeightFormat::f16 || values.format != WeightFormat::f16;
  }
};

// Sequences with one row: a single kernel, which splits each one's keys among blocks.

struct SplitTuning {
  int blocks = 0;                     ///< How many to aim for in all.
  int least_keys = 0;                 ///< The fewest keys that are worth another block.
  bool share_multiprocessor = false;  ///< As in MatvecTuning.
};

struct SplitScratch {
  float* partials = nullptr;
  std::uint32_t* arrivals = nullptr;  ///< Zero between kernels.

  static constexpr int block_heads = 8;
  static constexpr int block_floats = block_heads * (max_head_width + 4);
};

void attend_single_rows(Stream& stream, const Hardware& hardware, const SplitTuning& tuning,
                        const AttentionLayer& layer, const Step& step, const SplitScratch& scratch,
                        Lookahead lookahead);

// Sequences with several rows: one kernel fills the cache and the queries, and another attends.

/// Room for the queries as halves.
constexpr std::size_t query_bytes(int rows, int heads, int head_width) {
  return static_cast<std::size_t>(rows) * heads * padded_head_width(head_width) * 2;
}

/// What the product before has left undone to the input of a layer without RoPE or gates.
struct UnfinishedInput {
  const float* token_scales = nullptr;                ///< Null if the input is finished.
  std::array<const float*, value_role + 1> biases{};  ///< By role. Any may be null.
};

void prepare_prompts(Stream& stream, const AttentionLayer& layer, const Step& step,
                     const UnfinishedInput& unfinished, std::byte* queries);
void attend_prompts(Stream& stream, const AttentionLayer& layer, const Step& step,
                    const std::byte* queries);

constexpr bool suits_wgmma(const AttentionLayer& layer) {
  return !layer.quantized() && layer.head_width <= 128;
}
void attend_prompts_wgmma(Stream& stream, const AttentionLayer& layer, const Step& step,
                          const std::byte* queries);

// One page's keys or values, to and from [KV head][token][head_width] in GGUF blocks.

void export_cache_page(Stream& stream, const AttentionLayer& layer, const Cache& cache, PageId page,
                       std::byte* portable);
void import_cache_page(Stream& stream, const AttentionLayer& layer, const Cache& cache, PageId page,
                       std::byte* portable);

}  // namespace kamerton::cuda
