#pragma once

#include <new>

#include "backends/cpu/kernels/byte_tile.h"
#include "backends/cpu/kernels/unpack.h"

/// Quantised weights times inputs that are rounded to bytes, with one scale per run of 32.
///
/// A few tokens are bound by memory, so they multiply the packed weights as those stream past. For
/// more, a span of the band is widened to bytes once, stays in the first-level cache, and all the
/// tokens run over it. Either way the float sums stay in memory, which leaves every register to the
/// integer tile.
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

  struct InputRun {
    std::array<std::int8_t, run_columns> values;
    float scale;
    /// With offsets, each group's sum, which they multiply. Without, what its integer sum starts
    /// from, to cancel the constant that makes the weights unsigned.
    std::array<std::conditional_t<HasOffset, float, std::int32_t>, per_run> corrections;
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

/// Sets the `scale` that takes a run's inputs to within ±`limit`, and returns its inverse.
[[gnu::always_inline]] inline float choose_scale(const float* input, float limit, float& scale) {
  // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
  Ints magnitudes{};
  KAMERTON_UNROLL
  for (int column = 0; column < run_columns; column += lanes) {
    magnitudes = maximum(magnitudes, load<Ints>(input + column) & 0x7FFFFFFF);
  }
  const float largest = __builtin_bit_cast(float, maximum_of(magnitudes));
  scale = largest * (1 / limit);
  return largest > 1e-30F ? limit / largest : 0;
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

template <typename Groups>
[[gnu::always_inline]] inline void quantize_run(const float* input, int zero,
                                                typename Groups::InputRun& run) {
  const float inverse = choose_scale(input, 127, run.scale);
  KAMERTON_UNROLL
  for (int group = 0; group < Groups::per_run; ++group) {
    Ints total{};
    KAMERTON_UNROLL
    for (int offset = 0; offset < Groups::quads * 4; offset += lanes) {
      const int column = group * Groups::quads * 4 + offset;
      const Ints rounded = round_to_ints(load_floats(input + column) * inverse);
      store_bytes(&run.values[column], rounded);
      total += rounded;
    }
    if constexpr (Groups::has_offset) {
      run.corrections[group] = run.scale * static_cast<float>(sum_of(total));
    } else {
      run.corrections[group] = -zero * sum_of(total);
    }
  }
}

template <typename Groups, int Zero>
void quantize_input(const float* row, int columns, PreparedInput input) {
  for (int run = 0; run < columns / run_columns; ++run) {
    auto& span = *span_at<typename Groups::InputSpan>(input, run / span_runs);
    quantize_run<Groups>(row + run * run_columns, Zero, span[run % span_runs]);
  }
}

/// Adds one run of a tile to its sums. `weights(strip, quad)` counts strips from `first_strip`.
template <typename Groups, int Tokens>
[[gnu::always_inline]] inline void add_run(const auto& weights, const SpanSteps& steps,
                                           const typename Groups::InputSpan* inputs, int run,
                                           int first_strip, float* sums) {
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
        float* address = sums + token * band_rows + row;
        Floats sum = load_floats(address);
        if constexpr (Groups::has_offset) {
          sum += load_floats(&steps.offsets[group][row]) * correction;
        }
        store(address, sum + to_floats(products[token][strip]) * (row_steps[strip] * scale));
      }
    }
    if constexpr (Tokens > 1) {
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
        add_run<Groups, Tokens>(weights, steps, inputs, run, first_strip, sums);
      }
    });
  }
}

template <typename Groups, int Tokens>
[[gnu::noinline, gnu::flatten]] void add_widened_span(const ProductScratch& scratch, int runs,
                                                      const typename Groups::InputSpan* inputs,
                                                      float* sums, Prefetcher& prefetcher) {
  for (int run = 0; run < runs; ++run) {
    prefetcher.step();
    for (int first = 0; first < band_strips; first += tile_strips) {
      const auto weights = [&](int strip, int quad) {
        return scratch.widened[run][quad][first + strip];
      };
      add_run<Groups, Tokens>(weights, scratch.steps, inputs, run, first, sums);
    }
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
  start_sums(task);
  if (task.tokens <= max_streaming_tokens<Block>) {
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
        span.next_span(span.runs() * std::max(1, task.tokens / byte_tile_tokens));
    for (int token = 0; token < task.tokens; token += byte_tile_tokens) {
      with_constant<byte_tile_tokens>(task.tokens - token, [&](auto tokens) {
        add_widened_span<Groups, tokens()>(scratch, span.runs(), inputs + token,
                                           task.sums + token * band_rows, prefetcher);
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
