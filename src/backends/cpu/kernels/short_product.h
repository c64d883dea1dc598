#pragma once

#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/short_tile.h"

/// Large batches with F16 or BF16 weights, in the arithmetic of short_tile.h. A tile's rows of one
/// span are rounded once, and stay in the first-level cache while all the tokens pass over them.
namespace kamerton::cpu::KAMERTON_ISA {

struct alignas(cache_line_bytes) ShortInput {
  std::array<float, pairs_in(span_columns)> pairs;
  float step;
};

struct ShortWeights {
  std::array<float, std::size_t{pairs_in(span_columns)} * short_tile_rows> pairs;
  std::array<float, short_tile_rows> steps;
};
static_assert(sizeof(ShortWeights) <= product_scratch_bytes);

inline void round_input(const float* row, int columns, PreparedInput input) {
  for (int first = 0; first < columns; first += span_columns) {
    ShortInput& span = *span_at<ShortInput>(input, first / span_columns);
    span.step = round_row(row + first, std::min(columns - first, +span_columns), span.pairs.data());
  }
}

template <int Tokens>
[[gnu::noinline, gnu::flatten]] void add_short_tile(const ShortWeights& weights, int pairs,
                                                    const ShortInput* inputs, SumRows sums) {
  multiply_short_tile<Tokens>(
      weights.pairs.data(), pairs, [&](int token, int pair) { return &inputs[token].pairs[pair]; },
      [&](int token, int strip, Floats products) {
        float* sum = sums[token] + strip * lanes;
        const Floats step = load_floats(&weights.steps[strip * lanes]) * inputs[token].step;
        store(sum, (sums.accumulates ? load_floats(sum) : Floats{}) + products * step);
      });
}

template <typename Element>
[[gnu::flatten]] void multiply_as_shorts(const ProductTask& task) {
  auto& weights = *new (task.scratch) ShortWeights;
  for (int first = 0; first < task.band.columns; first += span_columns) {
    const int columns = std::min(task.band.columns - first, +span_columns);
    const FloatPanels<Element> panels = panels_of<Element>(task.band, first, columns);
    const ShortInput* inputs = span_at<ShortInput>(task.input, first / span_columns);
    Prefetcher next_span(
        reinterpret_cast<const std::byte*>(panels.address(0, columns)), task.band.panel_stride,
        sizeof(Element) * panel_rows * span_columns,
        band_rows / short_tile_rows * std::max(1, task.tokens / short_tile_tokens));
    for (int row = 0; row < band_rows; row += short_tile_rows) {
      round_strips<tile_strips>(
          [&](int strip, int column) { return panels.load(row / lanes + strip, column); }, columns,
          {weights.pairs.data(), short_tile_rows, weights.steps.data()});
      for_short_tiles(task.tokens, [&](int token, auto count) {
        next_span.step();
        add_short_tile<count()>(
            weights, pairs_in(columns), inputs + token,
            {{task.sums + token * band_rows + row, band_rows}, task.accumulate || first > 0});
      });
    }
  }
}

/// F32 weights keep their precision.
inline ProductKernel short_product(WeightFormat format) {
  if (format != WeightFormat::f16 && format != WeightFormat::bf16) {
    return {};
  }
  return {sizeof(ShortInput), round_input,
          format == WeightFormat::f16 ? multiply_as_shorts<quant::F16>
                                      : multiply_as_shorts<quant::BF16>};
}

}  // namespace kamerton::cpu::KAMERTON_ISA
