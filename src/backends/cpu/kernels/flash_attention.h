#pragma once

#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/float_product.h"

/// Attention a page at a time with a running softmax, so that scores never leave the cache. Keys
/// are stored transposed, which makes both products the float tile with nothing summed across
/// lanes, and each page is read once for all the queries that share its KV head.
namespace kamerton::cpu::KAMERTON_ISA {

/// Where value `index` of a Q8_0 or Q4_0 block lies, in bytes from the block's start.
template <typename Block>
constexpr unsigned byte_in_block(unsigned index) {
  return sizeof(Half) + index % (sizeof(Block) - sizeof(Half));
}

/// A vector of such values, unscaled.
template <typename Block>
inline Floats cached_values(const std::byte* address, unsigned index) {
  if constexpr (Block::bits == 8) {
    return to_floats(widen_bytes(address));
  } else {
    return to_floats((widen_bytes(address) >> (index / 16 * 4) & 15) - Block::zero);
  }
}

/// A page of quantised keys as a matrix, with a row for each token.
template <typename Block>
struct QuantizedKeys {
  const std::byte* page;
  int rows;
  int columns;
  std::size_t stride;  ///< Always `page_tokens`.

  [[nodiscard]] const std::byte* blocks(unsigned column) const {
    return page + column / run_columns * sizeof(Block) * page_tokens;
  }
  [[nodiscard]] const std::byte* address(std::size_t strip, unsigned column) const {
    return blocks(column) + byte_in_block<Block>(column % run_columns) * page_tokens +
           strip * lanes;
  }
  [[nodiscard]] Floats load(std::size_t strip, unsigned column) const {
    return widen_halves(blocks(column) + sizeof(Half) * strip * lanes) *
           cached_values<Block>(address(strip, column), column % run_columns);
  }
};

/// A vector of a row that lies in its format's GGUF blocks.
template <typename Block>
inline Floats load_cached(const std::byte* row, unsigned strip) {
  if constexpr (Block::quantized) {
    const std::byte* block = row + strip * lanes / run_columns * sizeof(Block);
    const unsigned index = strip * lanes % run_columns;
    return widen_halves(block)[0] *
           cached_values<Block>(block + byte_in_block<Block>(index), index);
  } else {
    return widen_halves(row + strip * lanes * sizeof(Block));
  }
}

/// A page of quantised values as a matrix, with a column for each token.
template <typename Block>
struct QuantizedValues {
  const std::byte* page;
  int rows;
  int columns;
  std::size_t stride;  ///< In values, from one column to the next.

  [[nodiscard]] const std::byte* start(std::size_t column) const {
    return page + column * (stride / run_columns) * sizeof(Block);
  }
  [[nodiscard]] const std::byte* address(unsigned strip, int column) const {
    return start(column) + strip * lanes * sizeof(Block) / run_columns;
  }
  [[nodiscard]] Floats load(unsigned strip, int column) const {
    return load_cached<Block>(start(column), strip);
  }
};

using PageRows = std::array<const std::byte*, page_tokens>;

/// Decodes the columns [first, end) of some rows, to whole vectors, as [column][row].
template <typename Block>
[[gnu::noinline, gnu::flatten]] void expand_transposed(const PageRows& rows, int first, int end,
                                                       float* expanded) {
  for (int row = 0; row < page_tokens; row += lanes) {
    for (int column = first; column < end; column += lanes) {
      Square square;
      KAMERTON_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        square[lane] = load_cached<Block>(rows[row + lane], column / unsigned{lanes});
      }
      transpose(square);
      KAMERTON_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        store(expanded + (column - first + lane) * page_tokens + row, square[lane]);
      }
    }
  }
}

/// scores += keys * queries, for keys that lie as rows. A part of them at a time is transposed, and
/// stays in the first-level cache while all the queries pass.
inline void add_row_scores(const CacheView& cache, const PageRows& keys, const float* queries,
                           int query_count, float* expanded, float* scores) {
  constexpr int part_columns = 96;
  const WeightFormat format = cache.formats.keys;
  const auto expand = format == WeightFormat::q8_0   ? expand_transposed<quant::Q8_0>
                      : format == WeightFormat::q4_0 ? expand_transposed<quant::Q4_0>
                                                     : expand_transposed<quant::F16>;
  for (int first = 0; first < cache.head_width; first += part_columns) {
    const int columns = std::min(cache.head_width - first, +part_columns);
    expand(keys, first, first + columns, expanded);
    add_float_products(FloatPanels<quant::F32>{reinterpret_cast<const quant::F32*>(expanded),
                                               panel_rows, page_tokens, page_tokens, columns},
                       query_count, {queries + first, static_cast<std::size_t>(cache.head_width)},
                       {scores, page_tokens}, 0);
  }
}

/// outputs += page * inputs, where the page's keys or values form [columns][stride]. The same part
/// of the next page lies `next_page` bytes on.
template <template <typename> typename Quantized>
void add_page_products(const AttentionTask& task, WeightFormat format, const std::byte* page,
                       std::ptrdiff_t next_page, int rows, int columns, std::size_t stride,
                       TokenRows<const float> inputs, TokenRows<float> outputs) {
  const auto panels = [&]<typename Element>(const Element* elements, std::size_t column_stride) {
    return FloatPanels<Element>{elements, panel_rows, column_stride, rows, columns};
  };
  // A few queries decode the page in registers. For more, it is decoded once.
  const auto add_quantized = [&](const auto matrix) {
    if (task.query_count <= 2 * float_tile_tokens) {
      add_float_products(matrix, task.query_count, inputs, outputs, next_page);
      return;
    }
    for (int column = 0; column < columns; ++column) {
      for (int strip = 0; strip < rows / lanes; ++strip) {
        store(task.expanded + column * rows + strip * lanes, matrix.load(strip, column));
      }
    }
    add_float_products(panels(reinterpret_cast<const quant::F32*>(task.expanded), rows),
                       task.query_count, inputs, outputs, 0);
  };
  if (format == WeightFormat::q8_0) {
    add_quantized(Quantized<quant::Q8_0>{page, rows, columns, stride});
  } else if (format == WeightFormat::q4_0) {
    add_quantized(Quantized<quant::Q4_0>{page, rows, columns, stride});
  } else {
    add_float_products(panels(reinterpret_cast<const quant::F16*>(page), stride), task.query_count,
                       inputs, outputs, next_page);
  }
}

/// Turns one query's scores for a page into weights, of which only [first, end) count.
inline void update_softmax(const AttentionTask& task, int query, int first, int end) {
  float* scores = task.scores + query * page_tokens;
  if (first > 0 || end < page_tokens) {
    for (int token = 0; token < page_tokens; token += lanes) {
      const Ints tokens = lane_numbers() + token;
      store(scores + token, ((tokens >= first) & (tokens < end))
                                ? load_floats(scores + token)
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
    float* values = task.result.values + query * task.value_width;
    for (int i = 0; i < task.value_width; i += lanes) {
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

inline void score_page(const AttentionTask& task, std::ptrdiff_t offset, std::ptrdiff_t next_page) {
  const CacheView& cache = task.cache;
  std::memset(task.scores, 0, sizeof(float) * task.query_count * page_tokens);
  if (cache.keys != nullptr) {
    add_page_products<QuantizedKeys>(task, cache.formats.keys, cache.keys + offset, next_page,
                                     page_tokens, cache.head_width, page_tokens,
                                     {task.queries, static_cast<std::size_t>(cache.head_width)},
                                     {task.scores, page_tokens});
    return;
  }
  PageRows rows;
  for (int token = 0; token < page_tokens; ++token) {
    rows[token] = cache.values + offset + token * cache.row_bytes;
  }
  add_row_scores(cache, rows, task.queries, task.query_count, task.expanded, task.scores);
}

inline void start_softmax(const AttentionTask& task) {
  const std::size_t queries = task.query_count;
  std::memset(task.result.values, 0, sizeof(float) * queries * task.value_width);
  std::memset(task.lane_totals, 0, sizeof(Floats) * queries);
  for (int query = 0; query < task.query_count; ++query) {
    // Finite, so that a query that sees none of these pages gets zeros and not NaN.
    task.result.peaks[query] = -__FLT_MAX__;
  }
}

inline void attend(const AttentionTask& task) {
  const CacheView& cache = task.cache;
  if (!task.resumes) {
    start_softmax(task);
  }
  const int positions = task.query_count / task.queries_per_position;
  const auto offset_of = [&](int page) {
    return static_cast<std::ptrdiff_t>(task.pages[std::min(page, task.end_page - 1)] *
                                       cache.page_stride);
  };
  for (int page = task.first_page; page < task.end_page; ++page) {
    const std::ptrdiff_t offset = offset_of(page);
    const std::ptrdiff_t next_page = offset_of(page + 1) - offset;
    // Where the view of the task's nth position ends, counted from the page's start.
    const auto end_of = [&](int nth) {
      return std::min(task.first_position + nth + 1 + task.ahead, task.length) - page * page_tokens;
    };
    const int filled = std::min(end_of(positions - 1), +page_tokens);

    score_page(task, offset, next_page);
    for (int query = 0; query < task.query_count; ++query) {
      const int nth = query / task.queries_per_position;
      const int first = task.first_position + nth + 1 - task.lookback - page * page_tokens;
      update_softmax(task, query, task.lookback > 0 ? first : 0, end_of(nth));
    }
    add_page_products<QuantizedValues>(
        task, cache.formats.values, cache.values + offset, next_page, task.value_width, filled,
        cache.padded_width, {task.scores, page_tokens},
        {task.result.values, static_cast<std::size_t>(task.value_width)});
  }
  for (int query = 0; query < task.query_count; ++query) {
    task.result.totals[query] = sum_of(load_floats(task.lane_totals + query * lanes));
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
