#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/tensor.h"
#include "program/ops/common.h"

/// The ops that keep a paged cache.
namespace kamerton {

enum class RopePairing {
  adjacent,  ///< Pair i is elements 2i and 2i + 1.
  halves,    ///< Pair i is elements i and i + frequencies.size().
};

/// Rotates pair i of each head by position * frequencies[i], and multiplies it by `magnitude`.
/// Elements beyond the pairs pass unchanged. Every kind of RoPE scaling reduces to these numbers.
struct Rope {
  RopePairing pairing = RopePairing::adjacent;
  std::vector<float> frequencies;
  float magnitude = 1;
  int offset = 0;  ///< Added to the position.
  /// Empty, or for each pair the axis of the row's Place that stands in for its position.
  std::vector<std::uint8_t> axes;
};

/// Sharpens attention as the context grows, by a factor on the queries that rises in steps.
struct QueryGrowth {
  float rate = 0;
  int period = 1;

  [[nodiscard]] double at(int position) const {
    const int steps = position / period;
    return 1 + rate * std::log1p(steps);
  }
};

/// The heads in an Attention op's input, and what is done to them: each query and key head is
/// normalised and then rotated. Query head h uses KV head h / (queries / kv).
struct Heads {
  int queries = 0;
  int kv = 0;
  int width = 0;
  std::optional<RmsNorm> query_norm;  ///< [width]
  std::optional<RmsNorm> key_norm;    ///< [width]
  Rope rope;
  float scale = 1;  ///< Multiplies the scores before the softmax.
  /// Each query head in the input is followed by as many gates, whose sigmoids multiply its output.
  bool gated = false;
  /// The input ends with one gate for each query head, whose sigmoid multiplies that head's output.
  bool head_gates = false;
  /// If set, each value head is divided by sqrt(the mean of its squares + this).
  std::optional<float> value_epsilon;
  QueryGrowth growth;
  /// Empty, or for each query head one more score in its softmax, whose value is all zeros.
  std::vector<float> sinks;
};

/// Which cache an Attention op uses.
struct CacheChoice {
  /// If set, the ops that have this number use one cache, so a page holds what the last of them
  /// wrote. Otherwise the op has its own.
  std::optional<int> shared;
  /// The op writes nothing, since an earlier one has put the batch's keys and values in the shared
  /// cache. Its input holds none, and its mask is causal.
  bool borrowed = false;
};

/// A token sees itself and those before it.
struct CausalMask {
  int window = 0;  ///< If not 0, it sees only this many.
  /// A row of a run in Batch::media also sees the rest of that run.
  bool media_both_ways = false;
};

/// A token sees all of its segment, which is then a whole sequence.
struct BidirectionalMask {
  int reach = 0;  ///< If not 0, it sees only this many tokens to either side.
};

/// Cross attention. A token sees its entry in Batch::memories, which another op has written to the
/// shared cache. The input holds the queries alone, and nothing is written.
struct MemoryMask {};

/// A token sees those before it, and all of its segment, which is then a *block*. Ops that work on
/// blocks run only in decode batches.
struct BlockMask {
  int window = 0;  ///< As in CausalMask. It hides no later token.
};

/// A token sees the spans that an Index op has chosen for it, and the tokens up to its own that do
/// not yet fill a span.
struct IndexedMask {
  ActivationId spans = 0;  ///< That op's output.
  int span_tokens = 0;
};

using Mask = std::variant<CausalMask, BidirectionalMask, MemoryMask, BlockMask, IndexedMask>;

/// Prepares the heads, writes the keys and values to a paged cache, and attends over what the mask
/// shows of that cache. A token sees its own key and value as the cache rounds them.
struct AttentionOp {
  static constexpr std::string_view name = "Attention";

  ActivationId input = 0;  ///< Queries, keys and values side by side. The op may overwrite it.
  Heads heads;
  CacheChoice cache;
  Mask mask;
  ActivationId output = 0;  ///< [heads.queries * heads.width]

  /// With no query heads it has no output, and only writes a cache that another op shares.
  [[nodiscard]] bool stores_only() const { return heads.queries == 0; }
  [[nodiscard]] bool cross() const { return std::holds_alternative<MemoryMask>(mask); }
  [[nodiscard]] bool stores_keys() const { return !cross() && !cache.borrowed; }
  [[nodiscard]] std::int64_t input_width() const {
    const std::int64_t queries = heads.queries;
    const std::int64_t all = queries * (heads.gated ? 2 : 1) + (stores_keys() ? 2 * heads.kv : 0);
    return all * heads.width + (heads.head_gates ? queries : 0);
  }
  [[nodiscard]] bool bidirectional() const {
    return std::holds_alternative<BidirectionalMask>(mask);
  }
  [[nodiscard]] bool sees_media_both_ways() const {
    const auto* causal = std::get_if<CausalMask>(&mask);
    return causal != nullptr && causal->media_both_ways;
  }
  [[nodiscard]] bool sees_block() const { return std::holds_alternative<BlockMask>(mask); }
  /// Null under another mask.
  [[nodiscard]] const IndexedMask* indexed() const { return std::get_if<IndexedMask>(&mask); }
  /// As in BidirectionalMask, or 0.
  [[nodiscard]] int reach() const {
    return bidirectional() ? std::get<BidirectionalMask>(mask).reach : 0;
  }
  /// The most tokens that one sees up to its own, or 0 for all.
  [[nodiscard]] int lookback() const { return reach() > 0 ? reach() + 1 : window(); }
  /// The same if older ones may leave the cache, and otherwise 0.
  [[nodiscard]] int window() const {
    const auto* causal = std::get_if<CausalMask>(&mask);
    const auto* block = std::get_if<BlockMask>(&mask);
    return causal != nullptr ? causal->window : block != nullptr ? block->window : 0;
  }
};

/// Causal attention whose heads share one compressed cache. For each token that holds its *latent*,
/// normalised, and then its rotated key, with no values. For head h and a cached token:
///
///     key = (key_up[h]' * latent, the rotated key)
///     value = value_up[h] * latent
///
/// Back ends multiply the queries and the results by those matrices instead. As in Attention, a
/// token sees its own entry as the cache rounds it.
struct LatentAttentionOp {
  static constexpr std::string_view name = "LatentAttention";

  ActivationId queries = 0;  ///< [heads][plain_width, then rope_width]. The op may overwrite it.
  ActivationId latents = 0;  ///< [rank, then rope_width]. Likewise.
  RmsNorm norm;              ///< [rank]
  Rope rope;                 ///< Rotates the last `rope_width` elements of both inputs.
  Tensor key_up;             ///< [heads, rank, plain_width]
  Tensor value_up;           ///< [heads, value_width, rank]
  float scale = 1;           ///< Multiplies the scores before the softmax.
  QueryGrowth growth;
  /// As in CacheChoice. An op that `stores_only` has no queries, matrices or output.
  std::optional<int> shared_cache;
  bool stores_only = false;
  ActivationId output = 0;  ///< [heads * value_width]

  [[nodiscard]] int heads() const { return stores_only ? 0 : static_cast<int>(key_up.shape[2]); }
  [[nodiscard]] int rank() const { return static_cast<int>(norm.weight.size()); }
  [[nodiscard]] int rope_width() const { return static_cast<int>(2 * rope.frequencies.size()); }
  [[nodiscard]] int plain_width() const { return static_cast<int>(key_up.columns()); }
  [[nodiscard]] int value_width() const { return static_cast<int>(value_up.shape[1]); }
};

/// Chooses what sparse attention sees. A sequence is cut into *spans* of `span_tokens`, and a full
/// span's key is the mean of its tokens' keys, normalised, and rotated as its first token would be
/// (see Batch::span_shifts). Queries are normalised and rotated too. A span's score is the sum over
/// the query heads of max(0, query . key), and a token chooses among the spans that are full once
/// it is counted.
///
/// An output row holds the numbers of the `budget` best as floats, the earlier winning a tie. They
/// are in ascending order, and -1 fills the rest.
///
/// Its cache has one head and no values. A span's last token holds the span's key, and each other
/// token its own, so a sequence can be cut anywhere. The mean takes the last token's key as it is,
/// and the others as the cache rounds them.
struct IndexOp {
  static constexpr std::string_view name = "Index";

  ActivationId input = 0;  ///< The queries and one key, side by side. The op may overwrite it.
  int heads = 0;
  RmsNorm query_norm;  ///< [width]
  RmsNorm key_norm;    ///< [width]
  Rope rope;
  int span_tokens = 0;  ///< It divides a page.
  int budget = 0;
  ActivationId output = 0;  ///< [budget]

  [[nodiscard]] int width() const { return static_cast<int>(key_norm.weight.size()); }
};

}  // namespace kamerton
