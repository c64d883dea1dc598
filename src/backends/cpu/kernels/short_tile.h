#pragma once

#include "backends/cpu/kernels/elementwise.h"

/// Products of floats in 16-bit integers, of which x86 multiplies twice as many at a time.
///
/// Each operand is scaled so that its Euclidean length just fits 16 bits. By Cauchy and Schwarz, no
/// dot product can then overflow 32, so a tile's sums stay integers to the end. Over 256 columns
/// the rounding errors are 1.4e-4 of the values' root mean square, which is less than F16's own.
///
/// A word holds a *pair*: column i, and above it column i + pairs_in(columns). That needs no
/// shuffles, and suits any width.
namespace kamerton::cpu::KAMERTON_ISA {

/// The rows of the operand that lies across the lanes of a tile.
inline constexpr int short_tile_rows = tile_strips * lanes;
inline constexpr int short_tile_tokens = 6;

/// Just under 2^15, for the error in a length.
inline constexpr float longest_shorts = 32'760;
/// Where a sum of squares starts, so that no length is 0.
inline constexpr float least_squares = 1e-30F;

constexpr int pairs_in(int columns) {
  return (columns + 1) / 2;
}

inline Floats round_to_pairs(Floats low, Floats high, Floats factor) {
  return as<Floats>((as<Words>(low * factor + rounder) & 0xFFFFU) |
                    as<Words>(high * factor + rounder) << 16);
}

/// Rounds a row, and returns its step: the value of a 1. It writes whole vectors.
[[gnu::flatten]] inline float round_row(const float* row, int columns, float* pairs) {
  const float length = __builtin_sqrtf(dot(row, row, columns) + least_squares);
  const auto factor = broadcast<Floats>(longest_shorts / length);
  const int half = pairs_in(columns);
  for (int i = 0; i < half; i += lanes) {
    store(pairs + i, round_to_pairs(load_some(row + i, half - i),
                                    load_some(row + half + i, columns - half - i), factor));
  }
  return length * (1 / longest_shorts);
}

/// Strips of a matrix as [pair][row], with a step for each row.
struct ShortRows {
  float* pairs;
  std::size_t stride;  ///< From one pair to the next.
  float* steps;

  [[nodiscard]] ShortRows from(int row) const { return {pairs + row, stride, steps + row}; }
};

template <int Strips>
using StripSums = std::array<Floats, Strips>;

/// Rounds the strips that `value(strip, column)` gives, whose rows have those sums of squares.
template <int Strips>
[[gnu::always_inline]] inline void round_strips(const auto& value, int columns,
                                                const StripSums<Strips>& squares,
                                                ShortRows result) {
  StripSums<Strips> factors;
  KAMERTON_UNROLL
  for (int strip = 0; strip < Strips; ++strip) {
    const Floats lengths = square_roots(squares[strip] + least_squares);
    factors[strip] = longest_shorts / lengths;
    store(result.steps + strip * lanes, lengths * (1 / longest_shorts));
  }
  const int half = pairs_in(columns);
  const auto put = [&](int pair, bool has_high) {
    KAMERTON_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      store(result.pairs + pair * result.stride + strip * lanes,
            round_to_pairs(value(strip, pair), has_high ? value(strip, half + pair) : Floats{},
                           factors[strip]));
    }
  };
  for (int pair = 0; pair < columns - half; ++pair) {
    put(pair, true);
  }
  if (columns % 2 == 1) {
    put(half - 1, false);
  }
}

template <int Strips>
[[gnu::always_inline]] inline void round_strips(const auto& value, int columns, ShortRows result) {
  StripSums<Strips> squares{};
  for (int column = 0; column < columns; ++column) {
    KAMERTON_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      const Floats own = value(strip, column);
      squares[strip] += own * own;
    }
  }
  round_strips<Strips>(value, columns, squares, result);
}

/// Multiplies a tile's rows, which lie as [pair][short_tile_rows], by the tokens whose pairs
/// `input(token, pair)` points to. It calls `finish(token, strip, sums)`, before either step.
template <int Tokens>
[[gnu::always_inline]] inline void multiply_short_tile(const float* rows, int pairs,
                                                       const auto& input, const auto& finish) {
  Tile<Ints, tile_strips, Tokens> sums;
  clear(sums);
  int pair = 0;
  do {
    std::array<Words, tile_strips> own;
    KAMERTON_UNROLL
    for (int strip = 0; strip < tile_strips; ++strip) {
      own[strip] = load<Words>(rows + pair * short_tile_rows + strip * lanes);
    }
    for_each_in(sums, [&](int token, int strip, Ints& sum) {
      sum = add_short_pairs(sum, own[strip],
                            broadcast<Words>(load<std::uint32_t>(input(token, pair))));
    });
  } while (++pair < pairs);
  for_each_in(sums, [&](int token, int strip, Ints sum) { finish(token, strip, to_floats(sum)); });
}

/// Calls `function(first token, count)` for each tile of tokens, with a constant count.
[[gnu::always_inline]] inline void for_short_tiles(int tokens, const auto& function) {
  for (int first = 0; first < tokens; first += short_tile_tokens) {
    with_constant<short_tile_tokens>(tokens - first, [&](auto count) { function(first, count); });
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
