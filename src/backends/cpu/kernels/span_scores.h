#pragma once

#include "backends/cpu/kernels/flash_attention.h"

/// An Index op's scores. Only the row of each span's last token is read, and a block of those is
/// transposed once for all the queries, so each vector lane is one span.
namespace kamerton::cpu::KAMERTON_ISA {

inline void score_spans(const SpanTask& task) {
  const CacheView& cache = task.cache;
  const int queries = task.rows * task.heads;
  for (int first = task.first_span; first < task.end_span; first += span_block) {
    PageRows keys;
    for (int index = 0; index < span_block; ++index) {
      const int last = std::min(first + index + 1, task.end_span) * task.span_tokens - 1;
      keys[index] = cache.values + task.pages[last / page_tokens] * cache.page_stride +
                    last % page_tokens * cache.row_bytes;
      for (std::size_t offset = 0; offset < cache.row_bytes; offset += cache_line_bytes) {
        __builtin_prefetch(keys[index] + offset);
      }
    }
    score_rows(cache, keys, task.queries, queries, task.expanded, task.products);
    for (int row = 0; row < task.rows; ++row) {
      for (int index = 0; index < span_block; index += lanes) {
        // This maximum drops NaN, so the scores can always be ordered.
        Floats sum{};
        for (int query = row * task.heads; query < (row + 1) * task.heads; ++query) {
          sum += maximum(Floats{}, load_floats(task.products + query * span_block + index));
        }
        store(task.scores + row * task.score_stride + first + index, sum);
      }
    }
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
