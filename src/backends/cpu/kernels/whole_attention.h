#pragma once

#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/short_tile.h"

/// Attention for many queries that all see all of an f16 cache, as an encoder's do.
///
/// Both products take the arithmetic of short_tile.h, and each lane is a query. So the softmax sums
/// nothing across lanes, and a head of any width fills its tiles. Queries are transposed as the
/// task starts, and results as it ends. A page is rounded once for all of the task's *groups* of
/// `short_tile_rows` queries.
namespace kamerton::cpu::KAMERTON_ISA {

class WholeAttention {
 public:
  explicit WholeAttention(const AttentionTask& task)
      : task_(task),
        width_(task.cache.head_width),
        padded_(task.cache.padded_width),
        free_(task.transposed),
        keys_{take(pairs_in(width_) * page_tokens), page_tokens, take(page_tokens)},
        values_{take(pairs_in(page_tokens) * padded_), static_cast<std::size_t>(padded_),
                take(padded_)},
        scores_(take(page_tokens * group_queries)),
        weights_{take(pairs_in(page_tokens) * group_queries), group_queries, take(group_queries)} {}

  void run() const {
    for (int first = 0; first < task_.query_count; first += group_queries) {
      start(first);
    }
    for (int page = task_.first_page; page < task_.end_page; ++page) {
      const int tokens = std::min(task_.length - page * page_tokens, +page_tokens);
      round_page(page, tokens);
      for (int first = 0; first < task_.query_count; first += group_queries) {
        const Group group = group_at(first);
        score(group, tokens);
        add_values(group, tokens, weigh(group, tokens));
      }
    }
    for (int first = 0; first < task_.query_count; first += lanes) {
      finish(first);
    }
  }

 private:
  static constexpr int group_queries = short_tile_rows;
  using Lanes = StripSums<tile_strips>;

  /// Each array is [...][group_queries].
  struct Group {
    float* sums;  ///< One for each column of a head.
    float* peaks;
    float* totals;
    ShortRows queries;
  };

  float* take(int floats) { return std::exchange(free_, free_ + floats); }

  [[nodiscard]] Group group_at(int first_query) const {
    const TokenRows<float> rows{free_ + first_query * (padded_ + 3 + pairs_in(width_)),
                                group_queries};
    return {rows[0],
            rows[padded_],
            rows[padded_ + 1],
            {rows[padded_ + 3], group_queries, rows[padded_ + 2]}};
  }

  /// The queries pass through the sums, on their way to being rounded.
  [[gnu::noinline, gnu::flatten]] void start(int first) const {
    const Group group = group_at(first);
    const TokenRows<const float> queries{task_.queries, static_cast<std::size_t>(width_)};
    const TokenRows<float> columns{group.sums, group_queries};
    for (int query = 0; query < group_queries; query += lanes) {
      for (int column = 0; column < width_; column += lanes) {
        Square square;
        KAMERTON_UNROLL
        for (int lane = 0; lane < lanes; ++lane) {
          const int own = std::min(first + query + lane, task_.query_count - 1);
          square[lane] = load_some(queries[own] + column, width_ - column);
        }
        transpose(square);
        KAMERTON_UNROLL
        for (int lane = 0; lane < lanes; ++lane) {
          store(columns[column + lane] + query, square[lane]);
        }
      }
      store(group.peaks + query, broadcast<Floats>(-__FLT_MAX__));
      store(group.totals + query, Floats{});
    }
    round_strips<tile_strips>(
        [&](int strip, int column) { return load_floats(columns[column] + strip * lanes); }, width_,
        group.queries);
    std::memset(group.sums, 0, sizeof(float) * padded_ * group_queries);
  }

  /// Slots past `tokens` may hold anything. Their keys are lanes that nothing reads.
  [[gnu::noinline, gnu::flatten]] void round_page(int page, int tokens) const {
    const auto round = [&](const std::byte* start, int rows, int columns, ShortRows result) {
      const auto* halves =
          reinterpret_cast<const quant::F16*>(start + task_.pages[page] * task_.cache.page_stride);
      for (int row = 0; row < rows; row += panel_rows) {
        round_strips<panel_strips>(
            [&](int strip, int column) {
              return load_floats(halves + column * rows + row + strip * lanes);
            },
            columns, result.from(row));
      }
    };
    round(task_.cache.keys, page_tokens, width_, keys_);
    round(task_.cache.values, padded_, tokens, values_);
  }

  [[gnu::noinline, gnu::flatten]] void score(const Group& group, int tokens) const {
    for_short_tiles(tokens, [&](int first, auto count) {
      const ShortRows keys = keys_.from(first);
      float* scores = scores_ + first * group_queries;
      multiply_short_tile<count()>(
          group.queries.pairs, pairs_in(width_),
          [&](int token, int pair) { return keys.pairs + pair * page_tokens + token; },
          [&](int token, int strip, Floats products) {
            store(scores + token * group_queries + strip * lanes, products * keys.steps[token]);
          });
    });
  }

  /// Turns the scores into rounded weights. Returns the factors for the earlier sums.
  [[nodiscard, gnu::noinline, gnu::flatten]] Lanes weigh(const Group& group, int tokens) const {
    const auto place = [scores = scores_](int strip, int token) {
      return scores + token * group_queries + strip * lanes;
    };
    const auto for_strips = [](const auto& function) {
      KAMERTON_UNROLL
      for (int strip = 0; strip < tile_strips; ++strip) {
        function(strip);
      }
    };
    Lanes tops;
    Lanes steps;
    for_strips([&](int strip) {
      tops[strip] = load_floats(place(strip, 0));
      steps[strip] = load_floats(group.queries.steps + strip * lanes);
    });
    for (int token = 1; token < tokens; ++token) {
      for_strips(
          [&](int strip) { tops[strip] = maximum(tops[strip], load_floats(place(strip, token))); });
    }
    Lanes totals{};
    Lanes squares{};
    for (int token = 0; token < tokens; ++token) {
      Lanes weights;
      for_strips([&](int strip) {
        weights[strip] = (load_floats(place(strip, token)) - tops[strip]) *
                         (steps[strip] * std::numbers::log2e_v<float>);
        weights[strip] = maximum(weights[strip], broadcast<Floats>(-64.0F));
      });
      weights = powers_of_two(weights);
      for_strips([&](int strip) {
        store(place(strip, token), weights[strip]);
        totals[strip] += weights[strip];
        squares[strip] += weights[strip] * weights[strip];
      });
    }
    round_strips<tile_strips>(
        [&](int strip, int token) { return load_floats(place(strip, token)); }, tokens, squares,
        weights_);
    Lanes kept;
    for_strips([&](int strip) {
      kept[strip] = join_page(group, strip * lanes, tops[strip] * steps[strip], totals[strip]);
    });
    return kept;
  }

  /// Moves some queries' earlier weights, and the page's, to their common peaks. Returns the factor
  /// for the former.
  [[nodiscard]] Floats join_page(const Group& group, int query, Floats tops, Floats totals) const {
    const Floats before = load_floats(group.peaks + query);
    const Floats peaks = maximum(before, tops);
    const Floats kept = exp_nonpositive(before - peaks);
    const Floats share = exp_nonpositive(tops - peaks);
    store(group.peaks + query, peaks);
    store(group.totals + query, load_floats(group.totals + query) * kept + totals * share);
    store(weights_.steps + query, load_floats(weights_.steps + query) * share);
    return kept;
  }

  [[gnu::noinline, gnu::flatten]] void add_values(const Group& group, int tokens,
                                                  const Lanes& kept) const {
    for_short_tiles(width_, [&](int first, auto count) {
      const ShortRows values = values_.from(first);
      const float* steps = weights_.steps;
      float* sums = group.sums + first * group_queries;
      multiply_short_tile<count()>(
          weights_.pairs, pairs_in(tokens),
          [&](int column, int pair) { return values.pairs + pair * values.stride + column; },
          [&](int column, int strip, Floats products) {
            float* sum = sums + column * group_queries + strip * lanes;
            const Floats step = load_floats(steps + strip * lanes) * values.steps[column];
            store(sum, load_floats(sum) * kept[strip] + products * step);
          });
    });
  }

  /// Writes the results of up to `lanes` queries.
  [[gnu::noinline, gnu::flatten]] void finish(int first) const {
    const int query = first % group_queries;
    const Group group = group_at(first - query);
    const int count = std::min(task_.query_count - first, +lanes);
    const PartialAttention& result = task_.result;
    store_some(result.peaks + first, count, load_floats(group.peaks + query));
    store_some(result.totals + first, count, load_floats(group.totals + query));
    for (int column = 0; column < padded_; column += lanes) {
      Square square;
      KAMERTON_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        square[lane] = load_floats(group.sums + (column + lane) * group_queries + query);
      }
      transpose(square);
      for (int lane = 0; lane < count; ++lane) {
        store(result.values + (first + lane) * padded_ + column, square[lane]);
      }
    }
  }

  const AttentionTask task_;
  const int width_;
  const int padded_;
  float* free_;             ///< The scratch that the arrays below leave, which holds the groups.
  const ShortRows keys_;    ///< Its rows are a page's tokens.
  const ShortRows values_;  ///< Its rows are a head's columns.
  float* const scores_;     ///< [token][group_queries], before the queries' steps.
  const ShortRows weights_;
};

inline void attend_whole(const AttentionTask& task) {
  WholeAttention(task).run();
}

}  // namespace kamerton::cpu::KAMERTON_ISA
