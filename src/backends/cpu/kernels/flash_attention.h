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

inline int transpose_to_halves(const float* keys, std::size_t stride, int tokens, int width,
                               std::byte* columns) {
  const int whole = tokens / lanes * lanes;
  for (int token = 0; token < whole; token += lanes) {
    for (int column = 0; column < width; column += lanes) {
      Square square;
      KAMERTON_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        square[lane] = load_some(keys + (token + lane) * stride + column, width - column);
      }
      transpose(square);
      KAMERTON_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        if (column + lane < width) {
          store_halves(columns + ((column + lane) * page_tokens + token) * sizeof(Half),
                       square[lane]);
        }
      }
    }
  }
  return whole;
}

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

/// scores = keys * queries, for keys that lie as rows. A part of them at a time is transposed, and
/// stays in the first-level cache while all the queries pass.
inline void score_rows(const CacheView& cache, const PageRows& keys, const float* queries,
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
                       {{scores, page_tokens}, first > 0}, 0);
  }
}

/// Multiplies the inputs by a page, whose keys or values form [columns][stride]. The same part
/// of the next page lies `next_page` bytes on.
template <template <typename> typename Quantized>
void add_page_products(const AttentionTask& task, WeightFormat format, const std::byte* page,
                       std::ptrdiff_t next_page, int rows, int columns, std::size_t stride,
                       TokenRows<const float> inputs, SumRows outputs) {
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

/// One page's part in an AttentionTask.
class PageAttention {
 public:
  PageAttention(const AttentionTask& task, int page)
      : task_(task),
        start_(page * page_tokens),
        offset_(offset_of(page)),
        next_page_(offset_of(page + 1) - offset_),
        filled_(std::min(end_of(task.query_count / task.queries_per_position - 1), +page_tokens)),
        scored_((filled_ + panel_rows - 1) / panel_rows * panel_rows),
        fresh_(page == task.first_page && !task.resumes) {}

  void run() const {
    score();
    with_constant<page_tokens / panel_rows>(scored_ / panel_rows, [&](auto panels) {
      for (int query = 0; query < task_.query_count; query += lanes) {
        weigh<panels() * panel_rows>(query, std::min(task_.query_count - query, +lanes));
      }
    });
    const CacheView& cache = task_.cache;
    add_page_products<QuantizedValues>(
        task_, cache.formats.values, cache.values + offset_, next_page_, task_.value_width, filled_,
        cache.padded_width, {task_.scores, page_tokens},
        {{task_.result.values, static_cast<std::size_t>(task_.value_width)}, !fresh_});
  }

 private:
  [[nodiscard]] std::ptrdiff_t offset_of(int page) const {
    return static_cast<std::ptrdiff_t>(task_.pages[std::min(page, task_.end_page - 1)] *
                                       task_.cache.page_stride);
  }

  /// Where the view of the task's nth position ends, counted from the page's start.
  [[nodiscard]] int end_of(int nth) const {
    return std::min(task_.first_position + nth + 1 + task_.ahead, task_.length) - start_;
  }

  void score() const {
    const CacheView& cache = task_.cache;
    if (cache.keys != nullptr) {
      add_page_products<QuantizedKeys>(task_, cache.formats.keys, cache.keys + offset_, next_page_,
                                       scored_, cache.head_width, page_tokens,
                                       {task_.queries, static_cast<std::size_t>(cache.head_width)},
                                       {{task_.scores, page_tokens}, false});
      return;
    }
    PageRows rows;
    for (int token = 0; token < page_tokens; ++token) {
      rows[token] = cache.values + offset_ + token * cache.row_bytes;
    }
    score_rows(cache, rows, task_.queries, task_.query_count, task_.expanded, task_.scores);
  }

  /// Hides what a query at the nth position may not see. Returns the highest score of each lane.
  template <int Scored>
  [[nodiscard]] Floats mask(float* scores, int nth) const {
    const int end = end_of(nth);
    const int first =
        task_.lookback > 0 ? task_.first_position + nth + 1 - task_.lookback - start_ : 0;
    auto peaks = broadcast<Floats>(minus_infinity);
    KAMERTON_UNROLL_BAND
    for (int token = 0; token < Scored; token += lanes) {
      Floats part = load_floats(scores + token);
      if (token < first || token + lanes > end) {
        const Ints tokens = lane_numbers() + token;
        part = ((tokens >= first) & (tokens < end)) ? part : broadcast<Floats>(minus_infinity);
        store(scores + token, part);
      }
      peaks = maximum(peaks, part);
    }
    return peaks;
  }

  /// Turns the scores of up to `lanes` queries into weights. Their peaks and totals are found a
  /// square at a time, with a lane for each query.
  template <int Scored>
  [[gnu::flatten]] void weigh(int first, int count) const {
    const TokenRows<float> scores{task_.scores + first * page_tokens, page_tokens};
    const PartialAttention& result = task_.result;
    Square square;
    const int group = task_.queries_per_position;
    for (int query = 0, nth = first / group, head = first % group; query < lanes; ++query) {
      square[query] = query < count ? mask<Scored>(scores[query], nth) : Floats{};
      head = head + 1 < group ? head + 1 : 0;
      nth += head == 0 ? 1 : 0;
    }
    // Finite, so that a query that sees none of these pages gets zeros and not NaN.
    const Floats before =
        fresh_ ? broadcast<Floats>(-__FLT_MAX__) : load_some(result.peaks + first, count);
    const Floats peaks = maximum(before, maxima_of(square));
    const Floats kept = exp_nonpositive(before - peaks);
    store_some(result.peaks + first, count, peaks);
    for (int query = 0; query < lanes; ++query) {
      square[query] = query < count
                          ? exponentiate<Scored>(scores[query], result.peaks[first + query])
                          : Floats{};
    }
    const Floats totals = fresh_ ? Floats{} : load_some(result.totals + first, count);
    store_some(result.totals + first, count, totals * kept + sums_of(square));
    for (int query = 0; query < count && !fresh_; ++query) {
      if (kept[query] != 1) {
        float* values = result.values + (first + query) * task_.value_width;
        scale_row(values, kept[query], task_.value_width, values, /*adds=*/false);
      }
    }
  }

  /// Returns the total of each lane.
  template <int Scored>
  [[nodiscard]] static Floats exponentiate(float* scores, float peak) {
    Floats totals{};
    KAMERTON_UNROLL_BAND
    for (int token = 0; token < Scored; token += lanes) {
      const Floats weights = exp_nonpositive(load_floats(scores + token) - peak);
      store(scores + token, weights);
      totals += weights;
    }
    return totals;
  }

  const AttentionTask task_;
  const int start_;  ///< The position of its first token.
  const std::ptrdiff_t offset_;
  const std::ptrdiff_t next_page_;
  const int filled_;  ///< The tokens that any query sees,
  const int scored_;  ///< and those in whole panels.
  const bool fresh_;  ///< The result holds nothing yet.
};

inline void attend(const AttentionTask& task) {
  for (int page = task.first_page; page < task.end_page; ++page) {
    PageAttention(task, page).run();
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
