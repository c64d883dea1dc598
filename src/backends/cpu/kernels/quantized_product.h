#pragma once

#include <new>

#include "backends/cpu/kernels/byte_tile.h"
#include "backends/cpu/kernels/unpack.h"

/// Quantised weights times inputs that are rounded to bytes, with one scale per run of 32.
///
/// A few tokens are bound by memory, so they multiply the packed weights as those stream past. For
/// more, a span of the band is widened to bytes once, stays in the first-level cache, and all the
/// tokens run over it. The float sums stay in memory, which leaves every register to the integer
/// tile, except over a widened span with AVX-512: there a tile of half as many tokens holds both.
namespace kamerton::cpu::KAMERTON_ISA {

/// Narrow vectors are bound by arithmetic sooner, and then widening first is as fast. The same
/// holds for the coded formats.
template <typename Block>
inline constexpr int max_streaming_tokens = quant::CodedFormat<Block> ? 1
                                            : lanes == panel_rows     ? 4
                                                                      : 2;

/// All that a tile needs to know of a format. Formats that agree on it share their code.
template <int Bits, int GroupWeights, bool HasOffset>
struct Grouping {
  static constexpr int bits = Bits;
  static constexpr int quads = GroupWeights / 4;
  static constexpr int per_run = run_columns / GroupWeights;
  static constexpr bool has_offset = HasOffset;

  using Correction = std::conditional_t<HasOffset, float, std::int32_t>;

  struct InputRun {
    std::array<std::int8_t, run_columns> values;
    float scale;
    /// With offsets, each group's sum, which they multiply. Without, what its integer sum starts
    /// from, to cancel the constant that makes the weights unsigned.
    std::array<Correction, per_run> corrections;
  };
  using InputSpan = std::array<InputRun, span_runs>;
};

template <typename Block>
using GroupingOf = Grouping<byte_product == ByteProduct::pairs ? Block::bits : 8,
                            Block::group_weights, Block::has_offset>;

template <typename Block>
inline constexpr bool flips_sign = Block::bits == 8 && byte_product == ByteProduct::unsigned_quads;

template <typename Block>
[[gnu::always_inline]] inline Words multiplicands(const PackedSpan<Block>& span,
                                                  const SpanSteps& steps, int strip, int run,
                                                  int quad) {
  return span.values(steps, strip, run, quad) ^ (flips_sign<Block> ? 0x80808080U : 0U);
}

/// Of each lane of a run. Magnitudes are compared as integers, so that a NaN wins and reaches the
/// result.
[[gnu::always_inline]] inline Ints largest_magnitudes(const float* input) {
  Ints magnitudes = load<Ints>(input) & 0x7FFFFFFF;
  KAMERTON_UNROLL
  for (int column = lanes; column < run_columns; column += lanes) {
    magnitudes = maximum(magnitudes, load<Ints>(input + column) & 0x7FFFFFFF);
  }
  return magnitudes;
}

/// Sets the `scale` that takes `largest` to `limit`, and returns its inverse.
template <typename Number>
[[gnu::always_inline]] inline Number scale_for(Number largest, float limit, Number& scale) {
  scale = largest * (1 / limit);
  return largest > 1e-30F ? limit / largest : Number{};
}

/// The same for a run's inputs.
[[gnu::always_inline]] inline float choose_scale(const float* input, float limit, float& scale) {
  return scale_for(__builtin_bit_cast(float, maximum_of(largest_magnitudes(input))), limit, scale);
}

inline void split_at_rounding(const float* values, int count, float* rounded, float* rest) {
  for (int first = 0; first < count; first += run_columns) {
    float scale = 0;
    const float inverse = choose_scale(values + first, 127, scale);
    for (int index = first; index < first + run_columns; index += lanes) {
      const Floats value = load_floats(values + index);
      const Floats kept = to_floats(round_to_ints(value * inverse)) * scale;
      store(rounded + index, kept);
      store(rest + index, value - kept);
    }
  }
}

/// Rounds one group of a run to bytes, and returns the total of each lane.
template <typename Groups>
[[gnu::always_inline]] inline Floats quantize_group(const float* input, float inverse,
                                                    std::int8_t* values) {
  Ints total{};
  KAMERTON_UNROLL
  for (int column = 0; column < Groups::quads * 4; column += lanes) {
    const Ints rounded = round_to_ints(load_floats(input + column) * inverse);
    store_bytes(values + column, rounded);
    total += rounded;
  }
  return to_floats(total);
}

/// Up to `lanes` runs at a time have their scales and sums found together, with a lane for each.
template <typename Groups, int Zero>
[[gnu::flatten]] void quantize_input(const float* row, int columns, PreparedInput input) {
  for (int first = 0; first < columns / run_columns; first += lanes) {
    const int count = std::min(columns / run_columns - first, +lanes);
    const auto values_of = [&](int index) { return row + (first + index) * run_columns; };
    const auto run_of = [&](unsigned index) -> typename Groups::InputRun& {
      const unsigned run = first + index;
      return (*span_at<typename Groups::InputSpan>(input, run / span_runs))[run % span_runs];
    };
    Square square;
    for (int index = 0; index < lanes; ++index) {
      // What follows is usually the next to be rounded.
      __builtin_prefetch(values_of(index + count));
      __builtin_prefetch(values_of(index + count) + run_columns / 2);
      square[index] = index < count ? as<Floats>(largest_magnitudes(values_of(index))) : Floats{};
    }
    const Floats largest = reduce_rows_of(square, [](Floats left, Floats right) {
      return as<Floats>(maximum(as<Ints>(left), as<Ints>(right)));
    });
    Floats scales;
    const Floats inverses = scale_for(largest, 127, scales);
    for (int group = 0; group < Groups::per_run; ++group) {
      const int column = group * Groups::quads * 4;
      for (int index = 0; index < lanes; ++index) {
        square[index] = index < count
                            ? quantize_group<Groups>(values_of(index) + column, inverses[index],
                                                     &run_of(index).values[column])
                            : Floats{};
      }
      const Floats corrections =
          sums_of(square) * (Groups::has_offset ? scales : broadcast<Floats>(float{-Zero}));
      for (int index = 0; index < count; ++index) {
        run_of(index).scale = scales[index];
        run_of(index).corrections[group] =
            static_cast<typename Groups::Correction>(corrections[index]);
      }
    }
  }
}

/// A tile's float sums, in a task's memory.
struct StoredSums {
  float* first;

  [[nodiscard]] Floats get(int token, int strip) const {
    return load_floats(first + token * band_rows + strip * lanes);
  }
  void set(int token, int strip, Floats sum) const {
    store(first + token * band_rows + strip * lanes, sum);
  }
};

template <int Tokens>
struct HeldSums {
  Tile<Floats, tile_strips, Tokens>& tile;

  [[nodiscard]] Floats get(int token, int strip) const { return tile[token][strip]; }
  void set(int token, int strip, Floats sum) const { tile[token][strip] = sum; }
};

/// Adds one run of a tile to its sums. They and `weights(strip, quad)` count strips from
/// `first_strip`.
template <typename Groups, int Tokens, typename Sums>
[[gnu::always_inline]] inline void add_run(const auto& weights, const SpanSteps& steps,
                                           const typename Groups::InputSpan* inputs, int run,
                                           int first_strip, Sums sums) {
  KAMERTON_UNROLL
  for (int part = 0; part < Groups::per_run; ++part) {
    Tile<Ints, tile_strips, Tokens> products;
    if constexpr (Groups::has_offset) {
      clear(products);
    } else {
      for_each_in(products, [&](int token, int /*strip*/, Ints& product) {
        product = broadcast<Ints>(inputs[token][run].corrections[part]);
      });
    }
    const int first_quad = part * Groups::quads;
    add_byte_products<Groups::bits, Groups::quads, tile_strips, Tokens>(
        products, [&](int strip, int quad) { return weights(strip, first_quad + quad); },
        [&](int token, int quad) { return &inputs[token][run].values[(first_quad + quad) * 4]; });

    const int group = run * Groups::per_run + part;
    const int first_row = first_strip * lanes;
    std::array<Floats, tile_strips> row_steps;
    KAMERTON_UNROLL
    for (int strip = 0; strip < tile_strips; ++strip) {
      row_steps[strip] = load_floats(&steps.steps[group][first_row + strip * lanes]);
    }
    KAMERTON_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const float scale = inputs[token][run].scale;
      const auto correction = inputs[token][run].corrections[part];
      KAMERTON_UNROLL
      for (int strip = 0; strip < tile_strips; ++strip) {
        const int row = first_row + strip * lanes;
        Floats sum = sums.get(token, strip);
        if constexpr (Groups::has_offset) {
          sum += load_floats(&steps.offsets[group][row]) * correction;
        }
        sums.set(token, strip,
                 sum + to_floats(products[token][strip]) * (row_steps[strip] * scale));
      }
    }
    if constexpr (Tokens > 1 && std::is_same_v<Sums, StoredSums>) {
      // Otherwise the compiler keeps sums and inputs for the next tile, and runs out of registers.
      asm volatile("" ::: "memory");
    }
  }
}

struct ProductScratch {
  SpanSteps steps;
  std::array<Tile<Words, band_strips, run_quads>, span_runs> widened;
};
static_assert(sizeof(ProductScratch) <= product_scratch_bytes);

template <typename Block, int Tokens>
[[gnu::noinline, gnu::flatten]] void multiply_streaming(const ProductTask& task, SpanSteps& steps) {
  using Groups = GroupingOf<Block>;
  float* sums = task.sums;
  const int distance = task.prefetch_bytes;
  for (int first = 0; first < task.band.columns; first += span_columns) {
    const PackedSpan<Block> span(task.band, first);
    const auto* inputs = span_at<typename Groups::InputSpan>(task.input, first / span_columns);
    span.for_runs(steps, [&](int run) {
      KAMERTON_UNROLL_BAND
      for (int first_strip = 0; first_strip < band_strips; first_strip += tile_strips) {
        const auto weights = [&](int strip, int quad) {
          span.prefetch(first_strip + strip, run, quad, distance);
          return multiplicands(span, steps, first_strip + strip, run, quad);
        };
        add_run<Groups, Tokens>(weights, steps, inputs, run, first_strip,
                                StoredSums{sums + first_strip * lanes});
      }
    });
  }
}

inline constexpr bool holds_sums = tile_strips == band_strips;
inline constexpr int span_tile_tokens = holds_sums ? byte_tile_tokens / 2 : byte_tile_tokens;

/// Unless it `accumulates`, it overwrites the sums.
template <typename Groups, int Tokens>
[[gnu::noinline, gnu::flatten]] void add_widened_span(const ProductScratch& scratch, int runs,
                                                      const typename Groups::InputSpan* inputs,
                                                      float* sums, bool accumulates,
                                                      Prefetcher& prefetcher) {
  const auto add_runs = [&](const auto& sums_from) {
    for (int run = 0; run < runs; ++run) {
      prefetcher.step();
      for (int first = 0; first < band_strips; first += tile_strips) {
        const auto weights = [&](int strip, int quad) {
          return scratch.widened[run][quad][first + strip];
        };
        add_run<Groups, Tokens>(weights, scratch.steps, inputs, run, first, sums_from(first));
      }
    }
  };
  if constexpr (holds_sums) {
    const StoredSums stored{sums};
    Tile<Floats, tile_strips, Tokens> tile;
    for_each_in(tile, [&](int token, int strip, Floats& sum) {
      sum = accumulates ? stored.get(token, strip) : Floats{};
    });
    add_runs([&](int /*first*/) { return HeldSums<Tokens>{tile}; });
    for_each_in(tile, [&](int token, int strip, Floats sum) { stored.set(token, strip, sum); });
  } else {
    if (!accumulates) {
      std::memset(sums, 0, sizeof(float) * band_rows * Tokens);
    }
    add_runs([&](int first) { return StoredSums{sums + first * lanes}; });
  }
}

template <typename Block>
[[gnu::flatten]] void widen(const PackedSpan<Block> span, ProductScratch& scratch) {
  span.for_runs(scratch.steps, [&](int run) {
    for (int strip = 0; strip < band_strips; ++strip) {
      std::array<Words, run_quads> quads;
      KAMERTON_UNROLL
      for (int quad = 0; quad < run_quads; ++quad) {
        quads[quad] = multiplicands(span, scratch.steps, strip, run, quad);
      }
      KAMERTON_UNROLL
      for (int quad = 0; quad < run_quads; ++quad) {
        scratch.widened[run][quad][strip] = quads[quad];
      }
    }
  });
}

template <typename Block>
void multiply_quantized(const ProductTask& task) {
  using Groups = GroupingOf<Block>;
  auto& scratch = *new (task.scratch) ProductScratch;
  if (task.tokens <= max_streaming_tokens<Block>) {
    start_sums(task);
    with_constant<max_streaming_tokens<Block>>(task.tokens, [&](auto tokens) {
      multiply_streaming<Block, tokens()>(task, scratch.steps);
    });
    return;
  }
  for (int first = 0; first < task.band.columns; first += span_columns) {
    const PackedSpan<Block> span(task.band, first);
    const auto* inputs = span_at<typename Groups::InputSpan>(task.input, first / span_columns);
    widen(span, scratch);
    Prefetcher prefetcher =
        span.next_span(span.runs() * std::max(1, task.tokens / span_tile_tokens));
    for (int token = 0; token < task.tokens; token += span_tile_tokens) {
      with_constant<span_tile_tokens>(task.tokens - token, [&](auto tokens) {
        add_widened_span<Groups, tokens()>(scratch, span.runs(), inputs + token,
                                           task.sums + token * band_rows,
                                           task.accumulate || first > 0, prefetcher);
      });
    }
  }
}

template <typename Block>
FormatKernels quantized_kernels() {
  using Held = quant::HeldAs<Block>;
  using Groups = GroupingOf<Held>;
  constexpr int zero = flips_sign<Held> ? 128 : stored_zero<Held>;
  return {
      {sizeof(typename Groups::InputSpan), quantize_input<Groups, zero>, multiply_quantized<Held>},
      read_quantized_row<Held>};
}

}  // namespace kamerton::cpu::KAMERTON_ISA
