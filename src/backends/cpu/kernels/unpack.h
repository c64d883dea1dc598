#pragma once

#include <algorithm>

#include "backends/cpu/kernels/coded_strip.h"
#include "backends/cpu/kernels/product_support.h"

/// Reading a band of quantised weights, a span at a time.
namespace kamerton::cpu::KAMERTON_ISA {

/// A weight is `step * value + offset`, with one step and offset for each group of each row.
struct SpanSteps {
  static constexpr int max_groups = span_columns / 16;

  alignas(cache_line_bytes) std::array<std::array<float, band_rows>, max_groups> steps;
  std::array<std::array<float, band_rows>, max_groups> offsets;
  std::array<StripEntries, band_strips> entries;  ///< For a format with a codebook.
};

/// Byte `index` of every lane.
template <bool Signed>
[[gnu::always_inline]] inline Ints byte_of(Words quads, int index) {
  if constexpr (Signed) {
    return as<Ints>(quads << (24 - 8 * index)) >> 24;
  } else {
    return as<Ints>(quads >> (8 * index) & 0xFFU);
  }
}

template <typename Block>
class PackedSpan {
 public:
  using Panel = PanelOf<Block>;
  static_assert(sizeof(Panel) == sizeof(Block) * panel_rows);
  static constexpr int run_bytes = sizeof(Panel) / Panel::runs;

  PackedSpan(const Band& band, int first_column)
      : start_(band.first_panel + first_column / Block::block_weights * sizeof(Panel)),
        panel_stride_(band.panel_stride),
        scales_(band.scales),
        runs_(std::min(band.columns - first_column, +span_columns) / run_columns) {}

  [[nodiscard]] int runs() const { return runs_; }

  /// Fetches the span that follows in memory, in `steps` steps.
  [[nodiscard]] Prefetcher next_span(int steps) const {
    return {start_ + runs_ * run_bytes, panel_stride_, span_runs * run_bytes, steps};
  }

  /// A quad of stored values for each row of a strip.
  [[nodiscard, gnu::always_inline]] Words values(const SpanSteps& steps, int strip, int run,
                                                 int quad) const {
    const Panel& panel = block(strip, run / unsigned{Panel::runs});
    if constexpr (quant::CodedFormat<Block>) {
      return CodedStrip<Block>(panel, first_row(strip))
          .values(steps.entries[strip], run % unsigned{Panel::runs}, quad);
    } else {
      const auto* words = &panel.words[Panel::first_word_of(run % unsigned{Panel::runs})];
      const auto word = [&](int index) { return load<Words>(&words[index][first_row(strip)]); };
      return Panel::ValuePlanes::extract(word, quad);
    }
  }

  /// Over all the strips and quads of a run, asks for the memory `distance` bytes past it.
  [[gnu::always_inline]] void prefetch(int strip, int run, int quad, int distance) const {
    if (strip % panel_strips != 0) {
      return;
    }
    const std::byte* ahead = start_ + strip / panel_strips * panel_stride_ + distance;
    KAMERTON_UNROLL
    for (int line = quad; line * cache_line_bytes < run_bytes; line += run_quads) {
      __builtin_prefetch(ahead + run * run_bytes + line * cache_line_bytes);
    }
  }

  /// Calls `function(run)` for each run in order, once `steps` holds that run's. Memory is thus
  /// read strictly forwards, without which it is half as fast.
  [[gnu::always_inline]] void for_runs(SpanSteps& steps, const auto& function) const {
    for (int index = 0; index < runs_ / Panel::runs; ++index) {
      KAMERTON_UNROLL_BAND
      for (int strip = 0; strip < band_strips; ++strip) {
        if constexpr (quant::CodedFormat<Block>) {
          const int group = index * Block::groups;
          const int row = strip * lanes;
          CodedStrip<Block>(block(strip, index), first_row(strip))
              .unpack(scales_, row, &steps.steps[group][row], &steps.offsets[group][row],
                      steps.entries[strip]);
        } else {
          unpack_kind<0>(strip, index, steps.steps.data());
          if constexpr (Block::has_offset) {
            unpack_kind<1>(strip, index, steps.offsets.data());
          }
        }
      }

#pragma GCC unroll 1
      for (int run = 0; run < Panel::runs; ++run) {
        function(index * Panel::runs + run);
      }
    }
  }

  /// The weights of one column, as `decode_weights` gives them.
  [[nodiscard, gnu::always_inline]] Floats weights(const SpanSteps& steps, int strip, int run,
                                                   int column) const {
    const Words quads = values(steps, strip, run, column / 4);
    const Floats value =
        to_floats(byte_of<Block::bits == 8>(quads, column % 4) - stored_zero<Block>);
    const int group = run * (run_columns / Block::group_weights) + column / Block::group_weights;
    const Floats scaled = value * load_floats(&steps.steps[group][strip * lanes]);
    if constexpr (Block::has_offset) {
      return scaled + load_floats(&steps.offsets[group][strip * lanes]);
    } else {
      return scaled;
    }
  }

 private:
  static unsigned first_row(unsigned strip) {
    return strip % panel_strips * lanes;
  }

  [[nodiscard]] const Panel& block(unsigned strip, unsigned index) const {
    return reinterpret_cast<const Panel*>(start_ + strip / panel_strips * panel_stride_)[index];
  }

  /// Unpacks the steps (kind 0) or the offsets (kind 1) of one block.
  template <int Kind>
  [[gnu::always_inline]] void unpack_kind(int strip, int index,
                                          std::array<float, band_rows>* groups) const {
    const Panel& panel = block(strip, index);
    const Floats scale = widen_halves(&panel.scales[Kind][first_row(strip)]);
    if constexpr (Block::groups == 1) {
      store(&groups[index][strip * lanes], scale);
    } else {
      const auto word = [&](int at) { return load<Words>(&panel.words[at][first_row(strip)]); };
      const Floats factor = Kind == 0 ? scale : -scale;
      KAMERTON_UNROLL
      for (int quad = 0; quad < Panel::group_quads; ++quad) {
        const Words quads = Panel::GroupPlanes::extract(word, Kind * Panel::group_quads + quad);
        KAMERTON_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          store(&groups[index * Block::groups + quad * 4 + byte][strip * lanes],
                factor * to_floats(byte_of<group_scale_bits<Block> == 8>(quads, byte)));
        }
      }
    }
  }

  const std::byte* start_;
  std::size_t panel_stride_;
  const float* scales_;
  int runs_;
};

template <typename Block>
void read_quantized_row(const Band& band, int row, float* weights) {
  SpanSteps steps;
  for (int first = 0; first < band.columns; first += span_columns) {
    const PackedSpan<Block> span(band, first);
    span.for_runs(steps, [&](int run) {
#pragma GCC unroll 4
      for (int column = 0; column < run_columns; ++column) {
        weights[first + run * run_columns + column] =
            span.weights(steps, row / lanes, run, column)[row % lanes];
      }
    });
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
