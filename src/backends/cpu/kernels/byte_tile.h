#pragma once

#include <algorithm>

#include "backends/cpu/kernels/vector.h"

/// The innermost integer loop: a tile of rows by tokens, over the quads that share a scale. Weights
/// are loaded once for all the tokens, and inputs are broadcast once for all the strips.
///
/// In each function `weights(strip, quad)` is a vector of `Bits`-bit weights, and
/// `inputs(token, quad)` is the address of a quad of inputs within ±127.
namespace kamerton::cpu::KAMERTON_ISA {

[[gnu::always_inline]] inline Words load_quad(const std::int8_t* address) {
#if defined(__ARM_FEATURE_DOTPROD) && !defined(__clang__) && !defined(KAMERTON_ISA_PORTABLE)
  // `sdot` reads lane 0 alone, but GCC would spend an instruction on filling the others.
  Words quad;
  asm("" : "=w"(quad) : "0"(load<float>(address)));
  return quad;
#else
  return broadcast<Words>(load<std::uint32_t>(address));
#endif
}

/// Calls `step(token, strip, weight vector, input vector)` over a tile, for one quad.
template <int Strips, int Tokens>
[[gnu::always_inline]] inline void for_tile(const auto& weights, const auto& inputs, int quad,
                                            const auto& step) {
  std::array<Words, Strips> loaded;
  KAMERTON_UNROLL
  for (int strip = 0; strip < Strips; ++strip) {
    loaded[strip] = weights(strip, quad);
  }
  KAMERTON_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    const Words input = load_quad(inputs(token, quad));
    KAMERTON_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      step(token, strip, loaded[strip], input);
    }
  }
}

/// Without a dot-product instruction, narrow weights are summed in 16 bits for as long as those
/// cannot overflow: a whole run, for four-bit weights.
template <int Bits, int Quads, int Strips, int Tokens>
[[gnu::always_inline]] inline void add_by_pairs(Tile<Ints, Strips, Tokens>& sums,
                                                const auto& weights, const auto& inputs) {
  constexpr int safe_quads = std::clamp(128 >> Bits, 1, Quads);
  KAMERTON_UNROLL
  for (int first = 0; first < Quads; first += safe_quads) {
    Tile<Shorts, Strips, Tokens> pairs;
    clear(pairs);
    KAMERTON_UNROLL
    for (int quad = first; quad < first + safe_quads; ++quad) {
      for_tile<Strips, Tokens>(
          weights, inputs, quad, [&](int token, int strip, auto weight, auto input) {
            pairs[token][strip] += multiply_pairs<Bits == 8>(weight, input);
            if (quad == first + safe_quads - 1) {
              sums[token][strip] = add_pairs(sums[token][strip], pairs[token][strip]);
              keep_in_register(sums[token][strip]);
            } else {
              keep_in_register(pairs[token][strip]);
            }
          });
    }
  }
}

#if defined(__ARM_FEATURE_MATMUL_INT8) && !defined(KAMERTON_ISA_PORTABLE)

/// `smmla` multiplies two tokens by two rows over two quads, twice the work of `sdot`.
template <int Quads, int Strips, int Tokens>
[[gnu::always_inline]] inline void add_by_matrices(Tile<Ints, Strips, Tokens>& sums,
                                                   const auto& weights, const auto& inputs) {
  // Turns two tokens of four rows into two 2x2 matrices, and back.
  const auto exchange_halves = [&] {
    KAMERTON_UNROLL
    for (int token = 0; token < Tokens; token += 2) {
      KAMERTON_UNROLL
      for (int strip = 0; strip < Strips; ++strip) {
        const Ints first = sums[token][strip];
        const Ints second = sums[token + 1][strip];
        sums[token][strip] = __builtin_shufflevector(first, second, 0, 1, 4, 5);
        sums[token + 1][strip] = __builtin_shufflevector(first, second, 2, 3, 6, 7);
      }
    }
  };
  const auto add = [](Ints& matrix, int8x16_t tokens, Words rows) {
    matrix = as<Ints>(vmmlaq_s32(as<int32x4_t>(matrix), tokens, as<int8x16_t>(rows)));
  };
  exchange_halves();
  KAMERTON_UNROLL
  for (int quad = 0; quad < Quads; quad += 2) {
    KAMERTON_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      const Words first = weights(strip, quad);
      const Words second = weights(strip, quad + 1);
      KAMERTON_UNROLL
      for (int token = 0; token < Tokens; token += 2) {
        const int8x16_t both =
            vcombine_s8(vld1_s8(inputs(token, quad)), vld1_s8(inputs(token + 1, quad)));
        add(sums[token][strip], both, __builtin_shufflevector(first, second, 0, 4, 1, 5));
        add(sums[token + 1][strip], both, __builtin_shufflevector(first, second, 2, 6, 3, 7));
      }
    }
  }
  exchange_halves();
}

#endif

template <int Bits, int Quads, int Strips, int Tokens>
[[gnu::always_inline]] inline void add_byte_products(Tile<Ints, Strips, Tokens>& sums,
                                                     const auto& weights, const auto& inputs) {
#if defined(__ARM_FEATURE_MATMUL_INT8) && !defined(KAMERTON_ISA_PORTABLE)
  if constexpr (Tokens % 2 == 0) {
    add_by_matrices<Quads, Strips, Tokens>(sums, weights, inputs);
    return;
  }
#endif
  if constexpr (byte_product == ByteProduct::pairs) {
    add_by_pairs<Bits, Quads, Strips, Tokens>(sums, weights, inputs);
  } else {
    KAMERTON_UNROLL
    for (int quad = 0; quad < Quads; ++quad) {
      for_tile<Strips, Tokens>(weights, inputs, quad,
                               [&](int token, int strip, Words weight, Words input) {
                                 sums[token][strip] = add_quads(sums[token][strip], weight, input);
                               });
    }
  }
}

}  // namespace kamerton::cpu::KAMERTON_ISA
