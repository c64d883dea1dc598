#pragma once

#include <array>
#include <numbers>
#include <type_traits>
#include <utility>

#include "backends/cpu/layout.h"

#if defined(KAMERTON_ISA_PORTABLE)
#include "backends/cpu/kernels/vector_portable.h"
#elif defined(__aarch64__)
#include "backends/cpu/kernels/vector_neon.h"
#elif defined(__AVX512F__)
#include "backends/cpu/kernels/vector_avx512.h"
#else
#include "backends/cpu/kernels/vector_avx2.h"
#endif

/// Unrolls a loop of constant length, so that the arrays it indexes live in registers.
#define KAMERTON_UNROLL _Pragma("GCC unroll 32")

/// Unrolls a loop over a band's strips. The portable set has 16 long ones: unrolling those gains
/// little, and would be a third of the time that it takes to compile.
#ifdef KAMERTON_ISA_PORTABLE
#define KAMERTON_UNROLL_BAND _Pragma("GCC unroll 1")
#else
#define KAMERTON_UNROLL_BAND KAMERTON_UNROLL
#endif

/// The vector layer: one instruction set's primitives, and what is built on them for all.
namespace kamerton::cpu::KAMERTON_ISA {

/// A *strip* is the rows that one vector holds.
inline constexpr int panel_strips = panel_rows / lanes;
inline constexpr int band_strips = band_rows / lanes;

template <typename Vector, int Strips, int Tokens>
using Tile = std::array<std::array<Vector, Strips>, Tokens>;

/// Calls `function(token, strip, vector)` over a tile. Clear one this way too: GCC leaves a tile
/// that is initialised with `{}` in memory.
template <typename Vector, std::size_t Strips, std::size_t Tokens>
[[gnu::always_inline]] inline void for_each_in(std::array<std::array<Vector, Strips>, Tokens>& tile,
                                               const auto& function) {
  KAMERTON_UNROLL
  for (std::size_t token = 0; token < Tokens; ++token) {
    KAMERTON_UNROLL
    for (std::size_t strip = 0; strip < Strips; ++strip) {
      function(token, strip, tile[token][strip]);
    }
  }
}

template <typename AnyTile>
[[gnu::always_inline]] inline void clear(AnyTile& tile) {
  for_each_in(tile, []<typename Vector>(int, int, Vector& vector) { vector = Vector{}; });
}

/// Calls `function` with `count`, which is 1 to `Most`, as a compile-time constant.
template <int Most>
[[gnu::always_inline]] inline void with_constant(int count, const auto& function) {
  if constexpr (Most > 1) {
    if (count < Most) {
      with_constant<Most - 1>(count, function);
      return;
    }
  }
  function(std::integral_constant<int, Most>{});
}

inline Floats load_floats(const float* address) {
  return load<Floats>(address);
}
inline Floats load_floats(const quant::F32* address) {
  return load<Floats>(address);
}
inline Floats load_floats(const quant::F16* address) {
  return widen_halves(address);
}
inline Floats load_floats(const quant::BF16* address) {
  return as<Floats>(widen_shorts(address) << 16);
}

/// Loads `count` floats, or a whole vector if there are more. The other lanes hold `padding`.
inline Floats load_some(const float* address, int count, float padding = 0) {
  if (count >= lanes) [[likely]] {
    return load_floats(address);
  }
  auto vector = broadcast<Floats>(padding);
  if constexpr (moves_some_lanes) {
    vector = load_first(address, count, vector);
  } else {
    std::memcpy(&vector, address, count * sizeof(float));
  }
  return vector;
}

inline void store_some(float* address, int count, Floats vector) {
  if (count >= lanes) [[likely]] {
    store(address, vector);
  } else if constexpr (moves_some_lanes) {
    store_first(address, count, vector);
  } else {
    const Floats copy = vector;
    std::memcpy(address, &copy, count * sizeof(float));
  }
}

/// 0, 1, 2 and so on.
inline Ints lane_numbers() {
  return []<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Ints{Lane...};
  }
  (std::make_integer_sequence<int, lanes>{});
}

/// `left`, unless `right` is greater.
template <typename Vector>
inline Vector maximum(Vector left, Vector right) {
  return right > left ? right : left;
}

/// Each lane takes the value of the one whose number differs in the bit `Distance`.
template <int Distance, typename Vector>
[[gnu::always_inline]] inline Vector swap_lanes(Vector vector) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
  }
  (std::make_integer_sequence<int, lanes>{});
}

/// Swaps the odd runs of `Distance` lanes in `low` with the even runs in `high`.
template <int Distance>
[[gnu::always_inline]] inline void exchange_runs(Floats& low, Floats& high) {
  [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    const Floats evens = __builtin_shufflevector(
        low, high, ((Lane & Distance) == 0 ? Lane : lanes + Lane - Distance)...);
    high = __builtin_shufflevector(low, high,
                                   ((Lane & Distance) == 0 ? Lane + Distance : lanes + Lane)...);
    low = evens;
  }
  (std::make_integer_sequence<int, lanes>{});
}

using Square = std::array<Floats, lanes>;

template <int Distance = lanes / 2>
[[gnu::always_inline]] inline void transpose(Square& square) {
  if constexpr (Distance > 0) {
    KAMERTON_UNROLL
    for (int row = 0; row < lanes; ++row) {
      if ((row & Distance) == 0) {
        exchange_runs<Distance>(square[row], square[row + Distance]);
      }
    }
    transpose<Distance / 2>(square);
  }
}

/// Lane i is row i's lanes, combined in a fixed order. The square is overwritten.
template <int Distance = lanes / 2>
[[gnu::always_inline]] inline Floats reduce_rows_of(Square& square, const auto& combine) {
  if constexpr (Distance == 0) {
    return square[0];
  } else {
    KAMERTON_UNROLL
    for (int row = 0; row < Distance; ++row) {
      exchange_runs<Distance>(square[row], square[row + Distance]);
      square[row] = combine(square[row], square[row + Distance]);
    }
    return reduce_rows_of<Distance / 2>(square, combine);
  }
}

[[gnu::always_inline]] inline Floats sums_of(Square& square) {
  return reduce_rows_of(square, [](Floats left, Floats right) { return left + right; });
}

[[gnu::always_inline]] inline Floats maxima_of(Square& square) {
  return reduce_rows_of(square, [](Floats left, Floats right) { return maximum(left, right); });
}

/// Combines all the lanes, in a fixed order.
template <int Distance = lanes / 2, typename Vector>
[[gnu::always_inline]] inline auto reduce(Vector vector, const auto& combine) {
  if constexpr (Distance == 0) {
    return vector[0];
  } else {
    return reduce<Distance / 2>(combine(vector, swap_lanes<Distance>(vector)), combine);
  }
}

template <typename Vector>
inline auto sum_of(Vector vector) {
  return reduce(vector, [](Vector left, Vector right) { return left + right; });
}

template <typename Vector>
inline auto maximum_of(Vector vector) {
  return reduce(vector, [](Vector left, Vector right) { return maximum(left, right); });
}

inline Floats square_roots(Floats vector) {
  for (int lane = 0; lane < lanes; ++lane) {
    vector[lane] = __builtin_sqrtf(vector[lane]);
  }
  return vector;
}

/// Adding this to a float below 2^22 leaves the nearest integer in the low bits.
inline constexpr float rounder = 0x1.8p23F;

inline Ints round_to_ints(Floats vector) {
  return as<Ints>(vector + rounder) - as<Ints>(broadcast<Floats>(rounder));
}

/// e^x for x <= 0, to a few units in the last place. It is 0 below e^-64, which keeps the products
/// that follow clear of slow subnormal arithmetic. NaN stays NaN.
inline Floats exp_nonpositive(Floats x) {
  const Floats shifted = x * std::numbers::log2e_v<float> + rounder;
  const Floats exponent = shifted - rounder;
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Floats rest = x - exponent * (355.0F / 512) + exponent * 2.12194440e-4F;
  Floats series = rest * (1.0F / 720) + 1.0F / 120;
  series = series * rest + 1.0F / 24;
  series = series * rest + 1.0F / 6;
  series = series * rest + 0.5F;
  series = series * rest + 1.0F;
  series = series * rest + 1.0F;
  const auto power = as<Floats>((as<Words>(shifted) + 127) << 23);
  return x < -64.0F ? Floats{} : series * power;
}

}  // namespace kamerton::cpu::KAMERTON_ISA
