#pragma once

#include <immintrin.h>

#include "backends/cpu/kernels/quantized_product.h"

/// Large batches of Q8_0 on AVX2, whose byte multiply saturates on full-range weights.
///
/// The way round that takes three instructions on the scarce multiplier ports. Winograd's identity
///   w0 a0 + w1 a1 = (w0 + a1) (w1 + a0) - w0 w1 - a0 a1
/// takes one, in 16 bits, and its last two terms each belong to one row or one token. Sums may wrap
/// on the way, since the result fits. The inputs get 16 bits for nothing.
namespace kamerton::cpu::KAMERTON_ISA::winograd {

/// Leaves room to add a weight.
inline constexpr float largest_input = 32'000;

/// Members 0 and 2 of a quad, and members 1 and 3, as 16-bit numbers.
template <typename Pair>
struct Quad {
  Pair even;
  Pair odd;
};

struct InputRun {
  std::array<Quad<std::uint32_t>, run_quads> quads;
  float scale;
  std::uint32_t own_terms;
};
using InputSpan = std::array<InputRun, span_runs>;

struct WeightRun {
  Tile<Quad<Shorts>, tile_strips, run_quads> quads;
  std::array<Words, tile_strips> minus_own_terms;
};

struct Scratch {
  SpanSteps steps;
  std::array<std::array<WeightRun, span_runs>, band_strips / tile_strips> weights;
};
static_assert(sizeof(Scratch) <= product_scratch_bytes);

inline Words multiply_shorts(Shorts left, Shorts right) {
  return as<Words>(_mm256_madd_epi16(as<__m256i>(left), as<__m256i>(right)));
}

inline Shorts add_pair(Shorts weights, std::uint32_t inputs) {
  return weights + as<Shorts>(broadcast<Words>(inputs));
}

inline void prepare(const float* row, int columns, PreparedInput input) {
  for (int index = 0; index < columns / run_columns; ++index) {
    const float* values = row + index * run_columns;
    InputRun& run = span_at<InputSpan>(input, index / span_runs)[0][index % span_runs];
    const float inverse = choose_scale(values, largest_input, run.scale);
    Words own_terms{};
    for (int column = 0; column < run_columns; column += lanes) {
      const auto rounded = as<Words>(round_to_ints(load_floats(values + column) * inverse));
      const Words neighbours = __builtin_shufflevector(rounded, Words{}, 1, 8, 3, 8, 5, 8, 7, 8);
      own_terms += rounded * neighbours;
      const auto shorts = as<Shorts>(rounded);
      const auto ordered = __builtin_shufflevector(shorts, shorts, 0, 4, 2, 6, 8, 12, 10, 14);
      std::memcpy(&run.quads[column / 4], &ordered, sizeof(ordered));
    }
    run.own_terms = sum_of(own_terms);
  }
}

[[gnu::flatten]] inline void widen(const PackedSpan<quant::Q8_0> span, Scratch& scratch) {
  span.for_runs(scratch.steps, [&](int run) {
    for (int strip = 0; strip < band_strips; ++strip) {
      WeightRun& result = scratch.weights[strip / tile_strips][run];
      Words terms{};
      for (int quad = 0; quad < run_quads; ++quad) {
        const Words bytes = span.values(scratch.steps, strip, run, quad);
        const Quad<Shorts> weights{as<Shorts>(bytes << 8) >> 8, as<Shorts>(bytes) >> 8};
        result.quads[quad][strip % tile_strips] = weights;
        terms -= multiply_shorts(weights.even, weights.odd);
      }
      result.minus_own_terms[strip % tile_strips] = terms;
    }
  });
}

template <int Tokens>
[[gnu::noinline, gnu::flatten]] void add_tile(const Scratch& scratch, int runs, int first_strip,
                                              const InputSpan* inputs, float* sums) {
  for (int run = 0; run < runs; ++run) {
    const WeightRun& weights = scratch.weights[first_strip / tile_strips][run];
    Tile<Words, tile_strips, Tokens> products;
    for_each_in(products, [&](int token, int strip, Words& product) {
      product = weights.minus_own_terms[strip] - inputs[token][run].own_terms;
    });
    KAMERTON_UNROLL
    for (int quad = 0; quad < run_quads; ++quad) {
      std::array<Quad<Shorts>, tile_strips> loaded;
      KAMERTON_UNROLL
      for (int strip = 0; strip < tile_strips; ++strip) {
        loaded[strip].even = weights.quads[quad][strip].even;
        loaded[strip].odd = weights.quads[quad][strip].odd;
        keep_in_register(loaded[strip].even);
        keep_in_register(loaded[strip].odd);
      }
      for_each_in(products, [&](int token, int strip, Words& product) {
        const Quad<std::uint32_t>& input = inputs[token][run].quads[quad];
        product += multiply_shorts(add_pair(loaded[strip].even, input.odd),
                                   add_pair(loaded[strip].odd, input.even));
        keep_in_register(product);
      });
    }
    for_each_in(products, [&](int token, int strip, Words product) {
      const int row = (first_strip + strip) * lanes;
      const Floats step = load_floats(&scratch.steps.steps[run][row]) * inputs[token][run].scale;
      float* sum = sums + token * band_rows + row;
      store(sum, load_floats(sum) + to_floats(as<Ints>(product)) * step);
    });
  }
}

inline void multiply(const ProductTask& task) {
  auto& scratch = *new (task.scratch) Scratch;
  start_sums(task);
  for (int first = 0; first < task.band.columns; first += span_columns) {
    const PackedSpan<quant::Q8_0> span(task.band, first);
    const InputSpan* inputs = span_at<InputSpan>(task.input, first / span_columns);
    widen(span, scratch);
    Prefetcher prefetcher =
        span.next_span(band_strips / tile_strips * std::max(1, task.tokens / byte_tile_tokens));
    for (int strip = 0; strip < band_strips; strip += tile_strips) {
      for (int token = 0; token < task.tokens; token += byte_tile_tokens) {
        prefetcher.step();
        with_constant<byte_tile_tokens>(task.tokens - token, [&](auto tokens) {
          add_tile<tokens()>(scratch, span.runs(), strip, inputs + token,
                             task.sums + token * band_rows);
        });
      }
    }
  }
}

inline ProductKernel product() {
  return {sizeof(InputSpan), prepare, multiply};
}

}  // namespace kamerton::cpu::KAMERTON_ISA::winograd
