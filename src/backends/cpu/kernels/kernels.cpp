// Compiled once for each instruction set.

#include "backends/cpu/kernels/kernels.h"

#include "backends/cpu/kernels/conformer.h"
#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/flash_attention.h"
#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/low_rank.h"
#include "backends/cpu/kernels/mixers.h"
#include "backends/cpu/kernels/quantized_product.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/selective_scan.h"
#include "backends/cpu/kernels/span_scores.h"

#if defined(__AVX2__) && !defined(KAMERTON_ISA_PORTABLE)
#define KAMERTON_SHORTS
#include "backends/cpu/kernels/short_product.h"
#include "backends/cpu/kernels/whole_attention.h"
#endif
#ifdef KAMERTON_WINOGRAD
#include "backends/cpu/kernels/winograd_product.h"
#endif

namespace kamerton::cpu::KAMERTON_ISA {
namespace {

FormatKernels for_format(WeightFormat format) {
  FormatKernels result;
  quant::AllFormats::visit(format, [&]<typename Block>(std::type_identity<Block>) {
    if constexpr (Block::quantized) {
      result = quantized_kernels<Block>();
    } else {
      result = float_kernels<Block>();
      result.low_rank = {reduce_to_rank<Block>, expand_from_rank<Block>};
    }
  });
  return result;
}

#ifdef KAMERTON_SHORTS
ProductKernel large_product(WeightFormat format) {
#ifdef KAMERTON_WINOGRAD
  if (format == WeightFormat::q8_0) {
    return winograd::product();
  }
#endif
  return short_product(format);
}
#endif

std::uint32_t read_probe(const Band& band, std::size_t bytes) {
  Words checksum{};
  for (std::size_t offset = 0; offset < bytes; offset += vector_bytes) {
    KAMERTON_UNROLL
    for (int panel = 0; panel < band_panels; ++panel) {
      checksum ^= load<Words>(band.first_panel + panel * band.panel_stride + offset);
    }
  }
  return sum_of(checksum);
}

std::int64_t multiply_probe(int rounds) {
  constexpr int tokens = byte_tile_tokens;
  Tile<Ints, tile_strips, tokens> sums{};
  std::array<std::int8_t, run_columns * tokens> inputs{};
  Tile<Words, tile_strips, run_quads> weights{};
  for (int round = 0; round < rounds; ++round) {
    // The compiler must assume that the operands change and that the sums are needed.
    asm volatile("" : : "r"(&inputs), "r"(&weights), "r"(&sums) : "memory");
    Tile<Ints, tile_strips, tokens> products{};
    add_byte_products<4, run_quads, tile_strips, tokens>(
        products, [&](int strip, int quad) { return weights[quad][strip]; },
        [&](int token, int quad) { return &inputs[token * run_columns + quad * 4]; });
    sums = products;
  }
  return std::int64_t{2} * rounds * run_columns * tile_strips * lanes * tokens;
}

}  // namespace

Kernels kernels() {
  return {.for_format = for_format,
#ifdef KAMERTON_SHORTS
          .large_product = large_product,
          .attend_whole = attend_whole,
#endif
          .finish = finish,
          .normalize = normalize,
          .scale = scale_row,
          .split_at_rounding = split_at_rounding,
          .round_to_halves = round_to_halves,
          .transpose_to_halves = transpose_to_halves,
          .attend = attend,
          .score_spans = score_spans,
          .scale_by_sigmoids = scale_by_sigmoids,
          .log_sum_exp = log_sum_exp,
          .find_above = find_above,
          .read_probe = read_probe,
          .multiply_probe = multiply_probe,
          .mixers = {.convolve_gated = convolve_gated,
                     .convolve_centered = convolve_centered,
                     .convolve_head = convolve_head,
                     .convolve_silu = convolve_silu,
                     .apply_delta_rule = apply_delta_rule,
                     .scan = scan},
          .conformer = {multiply_plain, filter_channels, soften_sums},
          .rows = {.normalize_row = normalize_row,
                   .transform_row = transform_row,
                   .mix_row = mix_row,
                   .map_row = map_row,
                   .dot = dot}};
}

}  // namespace kamerton::cpu::KAMERTON_ISA
