#pragma once

#include <immintrin.h>

#include "backends/cpu/kernels/vector_types.h"

/// The vector layer for AVX2, with or without AVX-VNNI.
namespace kamerton::cpu::KAMERTON_ISA {

inline constexpr int tile_strips = 2;
inline constexpr int float_tile_tokens = 6;

inline Ints widen_bytes(const void* address) {
  return as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(address)));
}

inline Words widen_shorts(const void* address) {
  return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(address)));
}

inline Floats widen_halves(const void* address) {
  return _mm256_cvtph_ps(load<__m128i>(address));
}

inline void store_halves(void* address, Floats vector) {
  const __m128i halves = _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(address, &halves, sizeof(halves));
}

inline void store_bytes(void* address, Ints vector) {
  const auto whole = as<__m256i>(vector);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  _mm_storeu_si64(address, _mm_packs_epi16(shorts, shorts));
}

inline Words look_up_bytes(const std::int8_t* table, Words indices) {
  return as<Words>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), as<__m256i>(indices)));
}

#ifdef __AVXVNNI__

inline constexpr ByteProduct byte_product = ByteProduct::unsigned_quads;
inline constexpr int byte_tile_tokens = 6;

inline Ints add_quads(Ints sums, Words weights, Words inputs) {
  // Given the intrinsic, GCC copies the sums to another register and back.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
  return sums;
}

inline Ints add_short_pairs(Ints sums, Words left, Words right) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
  return sums;
}

#else

inline constexpr ByteProduct byte_product = ByteProduct::pairs;
inline constexpr int byte_tile_tokens = 4;

/// The instruction takes unsigned weights and saturates on full-range ones, so signed weights hand
/// their signs to the inputs.
template <bool SignedWeights>
inline Shorts multiply_pairs(Words weights, Words inputs) {
  const auto left = as<__m256i>(weights);
  const auto right = as<__m256i>(inputs);
  if constexpr (SignedWeights) {
    return as<Shorts>(_mm256_maddubs_epi16(_mm256_abs_epi8(left), _mm256_sign_epi8(right, left)));
  } else {
    return as<Shorts>(_mm256_maddubs_epi16(left, right));
  }
}

inline Ints add_pairs(Ints sums, Shorts pairs) {
  return sums + as<Ints>(_mm256_madd_epi16(as<__m256i>(pairs), _mm256_set1_epi16(1)));
}

inline Ints add_short_pairs(Ints sums, Words left, Words right) {
  sums += as<Ints>(_mm256_madd_epi16(as<__m256i>(left), as<__m256i>(right)));
  keep_in_register(sums);
  return sums;
}

#endif

}  // namespace kamerton::cpu::KAMERTON_ISA
