#pragma once

#include <cstdint>
#include <cstring>

/// The compiler's own vector types, as wide as this instruction set's registers. The build defines
/// KAMERTON_ISA, the namespace that keeps one set's inline functions apart from another's.
namespace kamerton::cpu::KAMERTON_ISA {

#if defined(KAMERTON_ISA_PORTABLE) || defined(__aarch64__)
inline constexpr int vector_bytes = 16;
#elif defined(__AVX512F__)
inline constexpr int vector_bytes = 64;
#else
inline constexpr int vector_bytes = 32;
#endif

inline constexpr int lanes = vector_bytes / 4;

using Floats [[gnu::vector_size(vector_bytes)]] = float;
using Ints [[gnu::vector_size(vector_bytes)]] = std::int32_t;
/// Raw bits, or a quad of bytes in each lane.
using Words [[gnu::vector_size(vector_bytes)]] = std::uint32_t;
using Shorts [[gnu::vector_size(vector_bytes)]] = std::int16_t;

/// Reinterprets a vector's bits.
template <typename To, typename From>
[[gnu::always_inline]] inline To as(From vector) {
  return reinterpret_cast<To>(vector);
}

/// Loads and stores need no alignment.
template <typename Value>
[[gnu::always_inline]] inline Value load(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

[[gnu::always_inline]] inline void store(float* address, Floats vector) {
  // Unlike memcpy, this tells the compiler that nothing but floats has changed.
  using Unaligned [[gnu::vector_size(vector_bytes), gnu::aligned(4)]] = float;
  *reinterpret_cast<Unaligned*>(address) = vector;
}

template <typename Vector, typename Scalar>
[[gnu::always_inline]] inline Vector broadcast(Scalar value) {
  return value - Vector{};
}

[[gnu::always_inline]] inline Floats to_floats(Ints vector) {
  return __builtin_convertvector(vector, Floats);
}

/// Stops the compiler from regrouping a chain of integer sums, which makes it spill the terms.
template <typename Vector>
[[gnu::always_inline]] inline void keep_in_register([[maybe_unused]] Vector& vector) {
#if defined(__x86_64__)
  asm("" : "+v"(vector));
#elif defined(__aarch64__)
  asm("" : "+w"(vector));
#endif
}

/// How an instruction set multiplies bytes.
enum class ByteProduct {
  pairs,           ///< `multiply_pairs` gives 16-bit sums of two products; `add_pairs` widens them.
  unsigned_quads,  ///< `add_quads` adds four products of unsigned weights and signed inputs.
  signed_quads,    ///< The same, with signed weights, and the inputs in lane 0 alone.
};

/// An instruction set defines only those that its ByteProduct names.
template <bool SignedWeights>
Shorts multiply_pairs(Words weights, Words inputs);
Ints add_pairs(Ints sums, Shorts pairs);
Ints add_quads(Ints sums, Words weights, Words inputs);

/// Adds the two products of each lane's signed 16-bit numbers. Only x86 has it.
Ints add_short_pairs(Ints sums, Words left, Words right);

/// Move only the first `count` lanes, where `moves_some_lanes`. The others keep those of `padding`.
template <typename Vector>
Vector load_first(const float* address, int count, Vector padding);
template <typename Vector>
void store_first(float* address, int count, Vector vector);
inline constexpr bool moves_some_lanes = vector_bytes == 64;

/// Replaces each 16-bit number with that entry of a table, as every set's `look_up_bytes` does for
/// bytes below 16. Only AVX-512 has it, and it only pays for short tables.
template <std::size_t Size>
Words permute_shorts(const std::uint16_t* table, Words indices);
inline constexpr std::size_t most_permuted_shorts = vector_bytes == 64 ? 1024 : 0;

}  // namespace kamerton::cpu::KAMERTON_ISA
