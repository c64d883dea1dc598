#pragma once

#include <immintrin.h>

#include "backends/cpu/kernels/vector_types.h"

/// The vector layer for AVX-512 with VNNI. The conversions name a full mask because GCC 12 warns
/// about the undefined vector inside their unmasked forms.
namespace kamerton::cpu::KAMERTON_ISA {

inline constexpr ByteProduct byte_product = ByteProduct::unsigned_quads;
inline constexpr int tile_strips = 4;
inline constexpr int byte_tile_tokens = 6;
inline constexpr int float_tile_tokens = 6;

inline constexpr __mmask16 all_lanes = 0xFFFF;

template <typename Vector>
inline Vector load_first(const float* address, int count, Vector padding) {
  return _mm512_mask_loadu_ps(padding, (1U << count) - 1, address);
}

template <typename Vector>
inline void store_first(float* address, int count, Vector vector) {
  _mm512_mask_storeu_ps(address, (1U << count) - 1, vector);
}

inline Ints widen_bytes(const void* address) {
  return as<Ints>(_mm512_maskz_cvtepi8_epi32(all_lanes, load<__m128i>(address)));
}

inline Words widen_shorts(const void* address) {
  return as<Words>(_mm512_maskz_cvtepu16_epi32(all_lanes, load<__m256i>(address)));
}

inline Floats widen_halves(const void* address) {
  return _mm512_maskz_cvtph_ps(all_lanes, load<__m256i>(address));
}

inline void store_halves(void* address, Floats vector) {
  const __m256i halves = _mm512_maskz_cvtps_ph(all_lanes, vector, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(address, &halves, sizeof(halves));
}

inline void store_bytes(void* address, Ints vector) {
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(all_lanes, as<__m512i>(vector));
  std::memcpy(address, &bytes, sizeof(bytes));
}

inline Words look_up_bytes(const std::int8_t* table, Words indices) {
  return as<Words>(_mm512_shuffle_epi8(
      _mm512_maskz_broadcast_i32x4(all_lanes, load<__m128i>(table)), as<__m512i>(indices)));
}

template <std::size_t Size>
[[gnu::always_inline]] inline Words permute_shorts(const std::uint16_t* table, Words indices) {
  const auto shorts = as<__m512i>(indices);
  if constexpr (Size == 64) {
    return as<Words>(
        _mm512_permutex2var_epi16(load<__m512i>(table), shorts, load<__m512i>(table + 32)));
  } else {
    constexpr std::size_t half = Size / 2;
    return as<Words>(
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(shorts, _mm512_set1_epi16(half)),
                                as<__m512i>(permute_shorts<half>(table, indices)),
                                as<__m512i>(permute_shorts<half>(table + half, indices))));
  }
}

inline Ints add_quads(Ints sums, Words weights, Words inputs) {
  // Given the intrinsic, GCC copies the sums to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
  return sums;
}

inline Ints add_short_pairs(Ints sums, Words left, Words right) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}

}  // namespace kamerton::cpu::KAMERTON_ISA
