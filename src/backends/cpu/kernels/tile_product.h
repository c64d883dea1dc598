#pragma once

#include <new>

#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/unpack.h"

/// Large batches on AMX's matrix tiles.
///
/// AMX can multiply bytes, but a scale every 32 weights would send each partial tile through memory
/// and the vector units. So a span of the band is decoded to bfloat16 once, for all the tokens, and
/// sums stay in their tiles. Rounding both operands to bfloat16 loses less than rounding the inputs
/// to bytes does.
///
/// `Tiles` supplies the instructions, so that a test can run all this on a CPU that lacks them.
namespace kamerton::cpu::KAMERTON_ISA {

/// Every tile is 16 rows of 16 words. A word of an operand pairs columns `i` and `i + 16` of a run.
inline constexpr int tile_rows = 16;
using TileRow = std::array<std::uint32_t, panel_rows>;
using PairedSpan = std::array<TileRow, span_runs>;
static_assert(token_padding == 2 * tile_rows);

struct TileScratch {
  SpanSteps steps;
  std::array<std::array<std::array<TileRow, tile_rows>, band_panels>, span_runs> weights;
};
static_assert(sizeof(TileScratch) <= product_scratch_bytes);

inline void store_pairs(std::uint32_t* address, Floats first, Floats second) {
  constexpr std::uint32_t half_step = 0x8000;
  const Words pairs =
      (as<Words>(first) + half_step) >> 16 | ((as<Words>(second) + half_step) & 0xFFFF0000U);
  std::memcpy(address, &pairs, sizeof(pairs));
}

inline void pair_input(const float* row, int columns, PreparedInput input) {
  const auto values = [&](int column) {
    return column < columns ? load_some(row + column, columns - column) : Floats{};
  };
  for (int run = 0; run * run_columns < columns; ++run) {
    auto& span = *span_at<PairedSpan>(input, run / span_runs);
    for (int pair = 0; pair < tile_rows; pair += lanes) {
      const int column = run * run_columns + pair;
      store_pairs(&span[run % span_runs][pair], values(column), values(column + tile_rows));
    }
  }
}

/// Fills a run's weight tiles from `weights(strip, column)`.
[[gnu::always_inline]] inline void pair_weights(int run, TileScratch& scratch,
                                                const auto& weights) {
  for (int strip = 0; strip < band_strips; ++strip) {
    std::array<TileRow, tile_rows>& tile = scratch.weights[run][strip / panel_strips];
    KAMERTON_UNROLL
    for (int first = 0; first < tile_rows; first += 4) {
      // A quad is computed before any of it is stored, so that the compiler can share its loads.
      Tile<Floats, 2, 4> pairs;
      KAMERTON_UNROLL
      for (int i = 0; i < 4; ++i) {
        pairs[i] = {weights(strip, first + i), weights(strip, first + i + tile_rows)};
      }
      KAMERTON_UNROLL
      for (int i = 0; i < 4; ++i) {
        store_pairs(&tile[first + i][strip % panel_strips * lanes], pairs[i][0], pairs[i][1]);
      }
    }
  }
}

/// Decodes the span that starts at column `first`, and returns where the next one starts.
template <typename Block>
[[gnu::flatten]] const std::byte* decode_span(const Band& band, int first, int runs,
                                              TileScratch& scratch) {
  if constexpr (Block::quantized) {
    const PackedSpan<Block> span(band, first);
    span.for_runs(scratch.steps, [&](int run) {
      pair_weights(run, scratch, [&](int strip, int column) {
        return span.weights(scratch.steps, strip, run, column);
      });
    });
  } else {
    const FloatPanels<Block> panels = panels_of<Block>(band, first, band.columns - first);
    for (int run = 0; run < runs; ++run) {
      pair_weights(run, scratch, [&](int strip, int column) {
        const int index = run * run_columns + column;
        return index < panels.columns ? panels.load(strip, index) : Floats{};
      });
    }
  }
  const int end = std::min(first + span_columns, band.columns);
  return band.first_panel + end / Block::block_weights * sizeof(Block) * panel_rows;
}

/// Adds a span to 32 tokens by 32 rows. Tiles 0 to 3 are sums, 4 and 5 inputs, 6 and 7 weights.
template <typename Tiles>
[[gnu::always_inline]] inline void add_tiles(const TileScratch& scratch, int runs, int panel,
                                             const PairedSpan* inputs, float* sums, bool fresh,
                                             const auto& meanwhile) {
  constexpr std::size_t sum_stride = sizeof(float) * band_rows;
  const auto for_sums = [&]<int... Index>(std::integer_sequence<int, Index...>, const auto& use) {
    (use(std::integral_constant<int, Index>{},
         sums + Index / 2 * tile_rows * band_rows + (panel + Index % 2) * panel_rows),
     ...);
  };
  constexpr std::make_integer_sequence<int, 4> sum_tiles;
  for_sums(sum_tiles, [&](auto tile, const float* address) {
    if (fresh) {
      Tiles::template clear<tile()>();
    } else {
      Tiles::template load<tile()>(address, sum_stride);
    }
  });
  for (int run = 0; run < runs; ++run) {
    Tiles::template stream<4>(&inputs[0][run], sizeof(PairedSpan));
    Tiles::template load<6>(&scratch.weights[run][panel], sizeof(TileRow));
    Tiles::template add_product<0, 4, 6>();
    Tiles::template load<7>(&scratch.weights[run][panel + 1], sizeof(TileRow));
    Tiles::template add_product<1, 4, 7>();
    Tiles::template stream<5>(&inputs[tile_rows][run], sizeof(PairedSpan));
    Tiles::template add_product<2, 5, 6>();
    Tiles::template add_product<3, 5, 7>();
    meanwhile();
  }
  for_sums(sum_tiles,
           [&](auto tile, float* address) { Tiles::template store<tile()>(address, sum_stride); });
}

template <typename Tiles, typename Block>
void multiply_by_tiles(const ProductTask& task) {
  constexpr int span_bytes = span_columns / Block::block_weights * sizeof(Block) * panel_rows;
  const int blocks = (task.tokens + token_padding - 1) / token_padding;
  auto& scratch = *new (task.scratch) TileScratch;
  Tiles::configure();
  for (int first = 0; first < task.band.columns; first += span_columns) {
    const int runs = std::min((task.band.columns - first - 1) / run_columns + 1, +span_runs);
    const int steps = blocks * runs * band_panels / 2;
    Prefetcher next_weights(decode_span<Block>(task.band, first, runs, scratch),
                            task.band.panel_stride, span_bytes, steps);
    const int quarter = first == 0 ? task.upcoming_bytes / band_panels : 0;
    Prefetcher next_inputs(task.upcoming, quarter, quarter, steps);
    const auto prefetch = [&] {
      next_inputs.step();
      next_weights.step();
    };
    const PairedSpan* inputs = span_at<PairedSpan>(task.input, first / span_columns);
    // Two panels' weights stay in the first-level cache while the inputs stream past.
    for (int panel = 0; panel < band_panels; panel += 2) {
      for (int token = 0; token < task.tokens; token += token_padding) {
        add_tiles<Tiles>(scratch, runs, panel, inputs + token, task.sums + token * band_rows,
                         first == 0 && !task.accumulate, prefetch);
      }
    }
  }
  Tiles::release();
}

/// F16 and F32 weights have none: they would lose bits that their users have paid for.
template <typename Tiles>
ProductKernel tile_product(WeightFormat format) {
  ProductKernel result;
  using Formats = decltype(quant::QuantizedFormats{} + quant::CodedFormats{} +
                           quant::FormatList<quant::BF16>{});
  Formats::visit(quant::held_format(format), [&]<typename Block>(std::type_identity<Block>) {
    result = {sizeof(PairedSpan), pair_input, multiply_by_tiles<Tiles, Block>};
  });
  return result;
}

}  // namespace kamerton::cpu::KAMERTON_ISA
