#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "backends/cuda/kernels/batch.h"
#include "backends/cuda/kernels/slots.h"
#include "program/ops.h"

/// The kernels behind Attention.
namespace kamerton::cuda {

/// A head's norm weights, RoPE and score scale, folded into two factors for each element d:
/// x[d] * own[d] * cos + x[partner of d] * partner[d] * sin, times the RMS factor if normalised.
struct HeadTransform {
  const float* own = nullptr;
  const float* partner = nullptr;
  bool normalized = false;
  float epsilon = 0;
};

/// A RoPE frequency in 2^-32 turns for each position, so that overflow does the range reduction.
inline std::uint32_t to_turns(float frequency) {
  return static_cast<std::uint32_t>(
      std::llround(std::ldexp(frequency / (2 * std::numbers::pi), 32)));
}

enum HeadRole : int { query_role, key_role, value_role };

/// The most columns of a head that a warp's registers hold. Two warps share a wider head.
inline constexpr int warp_head_width = 256;

constexpr int warps_per_head(int padded_width) {
  return padded_width > warp_head_width ? 2 : 1;
}

struct AttentionLayer {
  const float* input = nullptr;
  int input_width = 0;
  float* output = nullptr;
  int heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  HeadTransform query;  ///< Also scales for a base-2 softmax.
  HeadTransform key;
  HeadTransform value;  ///< Only its norm applies.
  QueryGrowth growth;
  const float* sinks = nullptr;          ///< Null, or scaled for a base-2 softmax.
  const std::uint32_t* turns = nullptr;  ///< For each element: see `to_turns`.
  const std::uint8_t* axes = nullptr;    ///< Null, or for each element: see Rope::axes.
  RopePairing pairing = RopePairing::adjacent;
  int pairs = 0;
  int rope_offset = 0;
  int window = 0;  ///< The keys that a token sees up to its own. Never 0: all is a large number.
  int ahead = 0;   ///< How many keys after its own a token of a prompt may see.
  bool media_both_ways = false;
  bool block = false;  ///< See BlockMask. The block's keys are in the cache already.
  bool gated = false;
  bool head_gates = false;
  /// The input is queries alone, and a sequence's position is the number of keys that it sees.
  bool cross = false;
  bool borrowed = false;  ///< See CacheChoice.
  // See IndexedMask.
  const float* spans = nullptr;  ///< [row][budget]
  int budget = 0;
  int span_tokens = 0;  ///< 0 under another mask.
  /// If set, the kernels for prompts show a row these keys alone: see `mark_seen_keys`.
  std::uint16_t* seen = nullptr;
  CacheGroup cache_group = CacheGroup::full;
  Cache keys;
  Cache values;

  [[nodiscard]] constexpr int group() const { return heads / kv_heads; }
  [[nodiscard]] constexpr bool wide() const { return head_width > warp_head_width; }
  [[nodiscard]] constexpr bool indexed() const { return span_tokens > 0; }
  /// How many of a sequence's first `tokens` the last of them does not see, since no span that was
  /// chosen holds them.
  [[nodiscard]] constexpr int unchosen(int tokens) const {
    return indexed() ? std::max(tokens / span_tokens - budget, 0) * span_tokens : 0;
  }
  [[nodiscard]] constexpr bool stores_keys() const { return !cross && !borrowed; }
  /// Whether the kernel for single rows stores their keys and values itself.
  [[nodiscard]] constexpr bool has_new_token() const {
    return stores_keys() && !block && !wide() && !indexed();
  }
  /// Otherwise, whether a causal row's own key is in the cache once that kernel has its inputs.
  [[nodiscard]] constexpr bool awaits_keys() const { return !cross && !block && !has_new_token(); }
  /// The offset of the table for this layer's group.
  [[nodiscard]] constexpr int page_table(const PackedSegment& segment) const {
    return cache_group == CacheGroup::windowed ? segment.window_pages : segment.pages;
  }
  [[nodiscard]] constexpr bool quantized() const {
    return keys.format != WeightFormat::f16 || values.format != WeightFormat::f16;
  }
};

// Single rows, tentative ones too: one kernel, which splits each one's keys among blocks.

struct SplitTuning {
  int blocks = 0;                     ///< How many to aim for in all, or in decode for each row.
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
                        const AttentionLayer& layer, const DeviceBatch& batch,
                        const SplitScratch& scratch, Lookahead lookahead);

/// The most spans whose places fit in a block's shared memory.
inline constexpr int max_budget = 4096;

/// Under an IndexedMask each row of a long prompt has keys of its own, so the same kernel takes it.
void attend_indexed_prompts(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch);

// Sequences with several rows: one kernel fills the cache and the queries, and another attends.

/// Room for the queries as halves.
constexpr std::size_t query_bytes(int rows, int heads, int head_width) {
  return static_cast<std::size_t>(rows) * heads * padded_head_width(head_width) * 2;
}

/// What the product before has left undone to the input of a layer without gates.
struct UnfinishedInput {
  const float* token_scales = nullptr;                ///< Null if the input is finished.
  std::array<const float*, value_role + 1> biases{};  ///< By role. Any may be null.
};

/// `shared_hardware` is as in ChainLink, and needs a decode batch of one row.
void prepare_prompts(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                     const UnfinishedInput& unfinished, std::byte* queries,
                     const Hardware* shared_hardware = nullptr);

/// The longest sequence that `mark_seen_keys` takes.
inline constexpr int max_marked_tokens = 1 << 15;

/// Fills AttentionLayer::seen from the spans that prompts' rows have chosen, as [page][batch
/// row][4] words. Word t has a bit for tokens 2t and 2t + 1 of each eight, which one lane scores.
void mark_seen_keys(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                    int pages);

void attend_prompts(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                    const std::byte* queries);

void attend_prompts_wgmma(Stream& stream, const AttentionLayer& layer, const DeviceBatch& batch,
                          const std::byte* queries);

}  // namespace kamerton::cuda
