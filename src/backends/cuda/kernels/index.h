#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/mixers.h"

/// The kernels behind Index.
namespace kamerton::cuda {

struct IndexLayer {
  /// The input, the heads' transforms and the cache, as for one KV head with no values.
  AttentionLayer heads;
  int span_tokens = 0;
  int budget = 0;
  float* output = nullptr;

  /// The spans that the token at `position` chooses among.
  [[nodiscard]] constexpr int full_spans(int position) const {
    return (position + 1) / span_tokens;
  }
};

/// Fills the cache, and prepares the queries of all the batch's rows: see `query_bytes`.
void store_index_keys(Stream& stream, const IndexLayer& layer, const DeviceBatch& batch,
                      std::byte* queries, const ChainLink& link);

/// Rows that choose together: `tokens` from `first_token` on, of each of some segments.
struct IndexSlab {
  /// A row of scores is a multiple of this long.
  static constexpr int score_granule = 16;

  const PackedSegment* segments = nullptr;
  int count = 0;
  int first_token = 0;
  int tokens = 0;
  int most_spans = 0;       ///< No row has more that are full.
  float* scores = nullptr;  ///< [segment][token][pitch()]

  [[nodiscard]] constexpr int pitch() const { return round_up(most_spans, score_granule); }
};

/// Rows whose spans are all within the budget need no scores.
void choose_spans(Stream& stream, const Hardware& hardware, const IndexLayer& layer,
                  const DeviceBatch& batch, const std::byte* queries, const IndexSlab& slab,
                  const ChainLink& link);

}  // namespace kamerton::cuda
