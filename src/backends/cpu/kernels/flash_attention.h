#pragma once

#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/float_product.h"

/// Attention a page at a time with a running softmax, so that scores never leave the cache. Keys
/// are stored transposed, which makes both products the float tile with nothing summed across
/// lanes, and each page is read once for all the queries that share its KV head.
namespace kamerton::cpu::KAMERTON_ISA {

/// Weight `index` of a vector of Q8_0 or Q4_0 blocks, given `byte(i)`, the address of byte `i` of
/// their values.
template <typename Block>
[[gnu::always_inline]] inline Floats cached_values(const auto& byte, int index) {
  if constexpr (Block::bits == 8) {
    return to_floats(widen_bytes(byte(index)));
  } else {
    return to_floats((widen_bytes(byte(index % 16)) >> (index / 16 * 4) & 15) - Block::zero);
  }
}

/// Decodes a page of keys to [head_width][page_tokens].
template <typename Block>
void expand_keys(const std::byte* page, int head_width, float* keys) {
  for (int first = 0; first < head_width; first += Block::block_weights) {
    const std::byte* scales = page + first / Block::block_weights * sizeof(Block) * page_tokens;
    const std::byte* values = scales + sizeof(Half) * page_tokens;
    for (int token = 0; token < page_tokens; token += lanes) {
      const Floats scale = widen_halves(scales + sizeof(Half) * token);
      const auto byte = [&](int index) { return values + index * page_tokens + token; };
      KAMERTON_UNROLL
      for (int i = 0; i < Block::block_weights; ++i) {
        store(keys + (first + i) * page_tokens + token, scale * cached_values<Block>(byte, i));
      }
    }
  }
}

/// Decodes `count` consecutive values.
template <typename Block>
void expand_values(const std::byte* page, int count, float* values) {
  for (int first = 0; first < count; first += Block::block_weights) {
    const std::byte* block = page + first / Block::block_weights * sizeof(Block);
    const float scale = widen_halves(block)[0];
    const auto byte = [&](int index) { return block + sizeof(Half) + index; };
    KAMERTON_UNROLL
    for (int i = 0; i < Block::block_weights; i += lanes) {
      store(values + first + i, scale * cached_values<Block>(byte, i));
    }
  }
}

/// outputs += page * inputs, where the page's keys or values form [columns][rows]. The same part
/// of the next page lies `next_page` bytes on.
template <bool Keys>
void add_page_products(const AttentionTask& task, const std::byte* page, std::ptrdiff_t next_page,
                       int rows, int columns, TokenRows<const float> inputs,
                       TokenRows<float> outputs) {
  const WeightFormat format = Keys ? task.cache.formats.keys : task.cache.formats.values;
  const auto add = [&]<typename Element>(const Element* elements, std::ptrdiff_t prefetch_bytes) {
    const FloatPanels<Element> matrix{elements, panel_rows, static_cast<std::size_t>(rows), rows,
                                      columns};
    add_float_products(matrix, task.query_count, inputs, outputs, prefetch_bytes);
  };
  if (format == WeightFormat::f16) {
    add(reinterpret_cast<const quant::F16*>(page), next_page);
    return;
  }
  const auto expand = [&]<typename Block>(std::type_identity<Block>) {
    if constexpr (Keys) {
      expand_keys<Block>(page, columns, task.expanded);
    } else {
      expand_values<Block>(page, rows * columns, task.expanded);
    }
  };
  if (format == WeightFormat::q8_0) {
    expand(std::type_identity<quant::Q8_0>{});
  } else {
    expand(std::type_identity<quant::Q4_0>{});
  }
  add(reinterpret_cast<const quant::F32*>(task.expanded), 0);
}

/// Turns one query's scores for a page into weights, of which only the first `visible` count.
inline void update_softmax(const AttentionTask& task, int query, int visible) {
  float* scores = task.scores + query * page_tokens;
  if (visible < page_tokens) {
    for (int token = 0; token < page_tokens; token += lanes) {
      store(scores + token, lane_numbers() < visible - token ? load_floats(scores + token)
                                                             : broadcast<Floats>(minus_infinity));
    }
  }
  float& peak = task.result.peaks[query];
  auto peaks = broadcast<Floats>(peak);
  for (int token = 0; token < page_tokens; token += lanes) {
    peaks = maximum(peaks, load_floats(scores + token));
  }
  const float new_peak = maximum_of(peaks);
  Floats totals = load_floats(task.lane_totals + query * lanes);
  if (new_peak > peak) {
    const Floats shrink = exp_nonpositive(broadcast<Floats>(peak - new_peak));
    float* values = task.result.values + query * task.cache.padded_width;
    for (int i = 0; i < task.cache.padded_width; i += lanes) {
      store(values + i, load_floats(values + i) * shrink);
    }
    totals *= shrink;
    peak = new_peak;
  }
  for (int token = 0; token < page_tokens; token += lanes) {
    const Floats weights = exp_nonpositive(load_floats(scores + token) - new_peak);
    store(scores + token, weights);
    totals += weights;
  }
  store(task.lane_totals + query * lanes, totals);
}

inline void attend(const AttentionTask& task) {
  const CacheView& cache = task.cache;
  const std::size_t queries = task.query_count;
  const auto head_width = static_cast<std::size_t>(cache.head_width);
  const auto padded_width = static_cast<std::size_t>(cache.padded_width);
  std::memset(task.result.values, 0, sizeof(float) * queries * padded_width);
  std::memset(task.lane_totals, 0, sizeof(Floats) * queries);
  for (int query = 0; query < task.query_count; ++query) {
    // Finite, so that a query that sees none of these pages gets zeros and not NaN.
    task.result.peaks[query] = -__FLT_MAX__;
  }
  const int positions = task.query_count / task.queries_per_position;
  const auto offset_of = [&](int page) {
    return static_cast<std::ptrdiff_t>(task.pages[std::min(page, task.end_page - 1)] *
                                       cache.page_stride);
  };
  for (int page = task.first_page; page < task.end_page; ++page) {
    const std::ptrdiff_t offset = offset_of(page);
    const std::ptrdiff_t next_page = offset_of(page + 1) - offset;
    const int first_visible = task.first_position + 1 - page * page_tokens;
    const int filled = std::min(first_visible + positions - 1, +page_tokens);

    std::memset(task.scores, 0, sizeof(float) * queries * page_tokens);
    add_page_products<true>(task, cache.keys + offset, next_page, page_tokens, cache.head_width,
                            {task.queries, head_width}, {task.scores, page_tokens});
    for (int query = 0; query < task.query_count; ++query) {
      update_softmax(task, query, first_visible + query / task.queries_per_position);
    }
    add_page_products<false>(task, cache.values + offset, next_page, cache.padded_width, filled,
                             {task.scores, page_tokens}, {task.result.values, padded_width});
  }
  for (int query = 0; query < task.query_count; ++query) {
    task.result.totals[query] = sum_of(load_floats(task.lane_totals + query * lanes));
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
