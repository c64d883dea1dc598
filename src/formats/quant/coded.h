#pragma once

#include <bit>
#include <concepts>
#include <type_traits>

#include "formats/quant/block.h"

/// In a *coded* format, a weight is its group's step times one of at most 16 `levels`, which a
/// *code* picks. A block either lists its codes, or takes their low bits from a codebook and their
/// top bits, the *signs*, from a list. Such a format says how its block `split`s into those fields,
/// and every decoder and kernel is built on that.
namespace kamerton::quant {

/// Eight consecutive weights are an *octet*.
enum class Signs {
  none,
  each_weight,
  even,  ///< Each weight has one, and each octet has an even number set.
  each_octet,
  each_group,
};

/// The scale of a group with code `c` is `(first + c * stride) * unit`. If it is `floating`, `c`
/// is instead an E4M3 number with no sign or NaN, which `unit` multiplies.
struct GroupScales {
  int bits = 0;
  int first = 1;
  int stride = 1;
  float unit = 1;
  bool floating = false;

  [[nodiscard]] constexpr float of(int code) const {
    if (floating) {
      const int in_512ths = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
      return static_cast<float>(in_512ths) / 512 * unit;
    }
    return static_cast<float>(first + code * stride) * unit;
  }
};

/// The `Scale` of a block that has none of its own, and takes that of its matrix.
struct MatrixScale {
  [[nodiscard]] static constexpr float to_float() { return 1; }
};

/// `Bits` is enough for any level, as an integer.
template <int BlockWeights, int GroupWeights, int Bits, Range ValueRange = Range::centered,
          typename ScaleType = Half>
struct Coded : Quantized<BlockWeights, GroupWeights, Bits, ValueRange> {
  using Scale = ScaleType;

  /// A format fills in those that it has.
  struct Fields {
    std::array<std::uint8_t, BlockWeights> codes;
    std::array<std::uint16_t, BlockWeights / 4> indices;
    std::array<std::uint8_t, BlockWeights / 8> signs;  ///< A bit for each weight.
    std::array<std::uint8_t, BlockWeights / GroupWeights> group_scales;
    /// A weight is less by its group's minimum times `minimum_scale`.
    std::array<std::uint8_t, BlockWeights / GroupWeights> group_minima;
    Scale scale;
    Half minimum_scale;
  };

  static constexpr Signs signs = Signs::none;
  static constexpr GroupScales group_scale{};
};

template <typename Block>
concept CodedFormat = requires {
  Block::levels;
};

/// It has a `codebook`, whose entries are `entry_weights` long.
template <typename Block>
concept CodebookFormat = CodedFormat<Block> && requires {
  Block::codebook;
};

template <typename Block>
concept ScaledFormat = std::same_as<typename Block::Scale, MatrixScale>;

template <typename Block>
struct Holder : std::type_identity<Block> {};
template <typename Block>
requires std::is_class_v<typename Block::Held>
struct Holder<Block> : std::type_identity<typename Block::Held> {
};

/// What back ends repack a block to: its own format, or a `Held` one that has the same `Fields`.
template <typename Block>
using HeldAs = typename Holder<Block>::type;

template <CodedFormat Block>
inline constexpr int code_bits = std::countr_zero(Block::levels.size());

template <CodedFormat Block>
constexpr int code_of(const typename Block::Fields& fields, int weight) {
  if constexpr (CodebookFormat<Block>) {
    constexpr int width = 16 / Block::entry_weights;
    const int entry = Block::codebook[fields.indices[weight / Block::entry_weights]];
    const int low = (entry >> (weight % Block::entry_weights * width)) & ((1 << width) - 1);
    return low | ((fields.signs[weight / 8] >> (weight % 8)) & 1) << (code_bits<Block> - 1);
  } else {
    return fields.codes[weight];
  }
}

/// Number `index` of those that are packed, `Bits` wide and lowest first, into `words`.
template <int Bits, std::unsigned_integral Word, std::size_t Size>
constexpr std::uint8_t packed_field(const std::array<Word, Size>& words, int index) {
  constexpr int per_word = 8 * sizeof(Word) / Bits;
  return (words[index / per_word] >> (index % per_word * Bits)) & ((1 << Bits) - 1);
}

/// The signs of an octet with Signs::even, of which files keep the low seven bits.
constexpr std::uint8_t with_even_parity(unsigned bits) {
  unsigned parity = bits & 127U;
  parity ^= parity >> 4;
  parity ^= parity >> 2;
  parity ^= parity >> 1;
  return static_cast<std::uint8_t>((bits & 127U) | parity << 7);
}

/// Codes that follow each other from the lowest bits of the first byte.
template <int Bits, std::size_t Size>
constexpr std::array<std::uint8_t, Size * 8 / Bits> split_in_order(
    const std::array<std::uint8_t, Size>& bytes) {
  constexpr std::size_t per_byte = 8 / Bits;
  std::array<std::uint8_t, Size * 8 / Bits> codes{};
  for (std::size_t byte = 0; byte < Size; ++byte) {
    for (std::size_t i = 0; i < per_byte; ++i) {
      codes[byte * per_byte + i] = (bytes[byte] >> (i * Bits)) & ((1 << Bits) - 1);
    }
  }
  return codes;
}

/// Each `Run` codes have their first half in the low nibbles of their bytes, and the second above.
template <std::size_t Run = 32, std::size_t Size>
constexpr std::array<std::uint8_t, 2 * Size> split_nibbles(
    const std::array<std::uint8_t, Size>& nibbles) {
  std::array<std::uint8_t, 2 * Size> codes{};
  for (std::size_t first = 0; first < Size; first += Run / 2) {
    for (std::size_t i = 0; i < Run / 2; ++i) {
      codes[2 * first + i] = nibbles[first + i] & 15;
      codes[2 * first + i + Run / 2] = nibbles[first + i] >> 4;
    }
  }
  return codes;
}

/// Each half of a block has 32 bytes: two bits for each of its four runs of 32 codes.
constexpr std::array<std::uint8_t, 256> split_bit_pairs(const std::array<std::uint8_t, 64>& pairs) {
  std::array<std::uint8_t, 256> codes{};
  for (int run = 0; run < 8; ++run) {
    for (int i = 0; i < 32; ++i) {
      codes[run * 32 + i] = (pairs[run / 4 * 32 + i] >> (run % 4 * 2)) & 3;
    }
  }
  return codes;
}

/// The even signs of a group's four octets, seven bits each, under its 4-bit scale.
struct SignsAndScale {
  std::array<std::uint16_t, 2> halves;

  constexpr void split_into(auto& fields, int group) const {
    const std::uint32_t word = halves[0] | std::uint32_t{halves[1]} << 16;
    for (int octet = 0; octet < 4; ++octet) {
      fields.signs[group * 4 + octet] = with_even_parity(word >> (7 * octet));
    }
    fields.group_scales[group] = word >> 28;
  }
};

}  // namespace kamerton::quant
