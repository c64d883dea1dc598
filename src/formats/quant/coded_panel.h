#pragma once

#include "formats/quant/coded.h"

/// How back ends hold the coded formats: one block from each of 16 rows, in as many bytes as the
/// file, rearranged so that a few shifts and masks yield a *quad*, the codes of four weights.
///
/// The readers take a `row`, which has `word(index)` and `tail()`. Those return a word, or a vector
/// of words from several rows, so CPUs and GPUs share them.
namespace kamerton::quant {

/// Where a quad lies in a word: its codes are `ColumnStride` bits apart, and the word's second
/// half of quads starts `HalfStride` bits above its first.
template <int ColumnStride, int HalfStride>
struct QuadOrder {
  static constexpr int half_stride = HalfStride;
  static constexpr std::uint32_t ones =
      1U | 1U << ColumnStride | 1U << 2 * ColumnStride | 1U << 3 * ColumnStride;

  /// From a code in each byte.
  static constexpr std::uint32_t arrange(std::uint32_t bytes) {
    if constexpr (ColumnStride == 4) {
      bytes = (bytes | bytes >> 4) & 0x00FF00FFU;
      return (bytes | bytes >> 8) & 0xFFFFU;
    } else {
      return bytes;
    }
  }
};
using ByteOrder = QuadOrder<8, 4>;     ///< For a byte shuffle.
using NibbleOrder = QuadOrder<4, 16>;  ///< For CUDA's byte permutation.

/// `Count` numbers of `Bits` bits from bit `First` of a row, as planes whose widths are powers of
/// two. If `Paired`, each number is two, in the halves of a word. Word `Tail` is the row's tail.
template <int Bits, int Count, int First, int Tail, bool Paired = false>
struct BitField {
  static constexpr int width = std::bit_floor(unsigned{Bits});
  static constexpr int plane_end = First + width * Count * (Paired ? 2 : 1);
  static constexpr int end = First + Bits * Count * (Paired ? 2 : 1);
  static constexpr std::uint32_t mask = ((1U << width) - 1) * (Paired ? 0x00010001U : 1U);
  static constexpr unsigned word_bits = Paired ? 16 : 32;
  using Rest = BitField<Bits - width, Count, plane_end, Tail, Paired>;

  static constexpr void insert(std::uint32_t* words, unsigned index, std::uint32_t number) {
    const unsigned bit = First % 32 + index * width;
    words[First / 32 + bit / word_bits] |= (number & mask) << (bit % word_bits);
    if constexpr (Bits > width) {
      Rest::insert(words, index, number >> width);
    }
  }

  [[gnu::always_inline]] static constexpr auto read(const auto& row, unsigned index) {
    const unsigned bit = First % 32 + index * width;
    const auto word = First / 32 == Tail ? row.tail() : row.word(First / 32 + bit / word_bits);
    const auto plane = (word >> (bit % word_bits)) & mask;
    if constexpr (Bits > width) {
      return plane | Rest::read(row, index) << width;
    } else {
      return plane;
    }
  }
};

/// A format's codebook with a nibble for each column of a quad, in the order of `nibbles`. The
/// second quad of an entry of eight is two bits above the first.
template <CodebookFormat Block>
constexpr auto arrange_codebook(std::array<int, 4> nibbles) {
  constexpr int width = 16 / Block::entry_weights;
  auto entries = Block::codebook;
  for (std::uint16_t& entry : entries) {
    int arranged = 0;
    for (int column = 0; column < Block::entry_weights; ++column) {
      const int code = (entry >> (column * width)) & ((1 << width) - 1);
      arranged |= code << (nibbles[column % 4] * 4 + column / 4 * 2);
    }
    entry = static_cast<std::uint16_t>(arranged);
  }
  return entries;
}

/// A row's words are its codes or indices, its signs, its group scales and its minima. *Runs* are
/// 32 weights long.
template <typename Block, typename Order>
class CodedPanel {
 public:
  static constexpr int rows = 16;
  static constexpr int runs = Block::block_weights / 32;
  using Scale = typename Block::Scale;

  /// A listed code of one or three bits keeps its top one apart, like a sign.
  static constexpr Signs signs =
      !CodebookFormat<Block> && code_bits<Block> % 2 == 1 ? Signs::each_weight : Block::signs;
  static constexpr int low_bits = code_bits<Block> - (signs == Signs::none ? 0 : 1);
  /// Low bits come in words of two or four quads: as listed, or from a pair of codebook entries.
  static constexpr int word_quads = low_bits == 2 ? 4 : 2;
  static constexpr int run_words = low_bits == 0 ? 0 : 8 / word_quads;

  /// The pair of indices that gives word `index` of the block's low bits.
  [[gnu::always_inline]] static constexpr auto index_pair(const auto& row, unsigned index) {
    return Indices::read(row, index);
  }

  /// The low bits of a quad of a run, from the word that holds them.
  [[gnu::always_inline]] static constexpr auto low_codes(auto word, unsigned quad) {
    return (word >> low_shift(quad)) & (Order::ones * ((1U << low_bits) - 1));
  }

  /// The signs of a quad of a run, each at bit `Bit` of its code.
  template <int Bit>
  [[gnu::always_inline]] static constexpr auto sign_codes(const auto& row, unsigned run,
                                                          unsigned quad) {
    constexpr std::uint32_t mask = Order::ones << Bit;
    if constexpr (has_sign_words) {
      auto word = row.word(low_end / 32 + run);
      if constexpr (signs == Signs::even) {
        word = (word & 0x0FFFFFFFU) ^ word << 4;
      }
      const int shift = static_cast<int>(sign_shift(quad)) - Bit;
      return (shift >= 0 ? word >> shift : word << -shift) & mask;
    } else {
      return -SharedSigns::read(row, signs == Signs::each_octet ? run * 4 + quad / 2 : run) & mask;
    }
  }

  [[gnu::always_inline]] static constexpr auto scale_code(const auto& row, unsigned run,
                                                          unsigned part) {
    if constexpr (signs == Signs::even) {
      if (part == 0) {
        return row.word(low_end / 32 + run) >> 28;
      }
    }
    return Scales::read(row, run * (run_groups - spare_groups) + part - spare_groups);
  }

  [[gnu::always_inline]] static constexpr auto minimum_code(const auto& row, unsigned group) {
    return Minima::read(row, group);
  }

  // Each of these is followed in memory by the same of the next row.
  [[nodiscard]] constexpr const std::uint32_t* word(unsigned index, unsigned row) const {
    return at<std::uint32_t>(0) + (index * rows + row);
  }
  [[nodiscard]] constexpr const std::uint16_t* tail(unsigned row) const {
    return at<std::uint16_t>(words * 4) + row;
  }
  [[nodiscard]] constexpr const Half* minimum_scale(unsigned row) const {
    return at<Half>(field_bytes) + row;
  }
  [[nodiscard]] constexpr const Scale* scale(unsigned row) const {
    return at<Scale>(sizeof(Block) - sizeof(Scale)) + row;
  }

  constexpr void store(int row, const typename Block::Fields& fields) {
    std::array<std::uint32_t, words + 1> packed{};
    for (int run = 0; run < runs; ++run) {
      pack_codes(fields, run, packed.data());
      pack_scales(fields, run, packed.data());
    }
    for (int index = 0; index < words; ++index) {
      at<std::uint32_t>(0)[index * rows + row] = packed[index];
    }
    if constexpr (field_bytes > words * 4) {
      at<std::uint16_t>(words * 4)[row] = static_cast<std::uint16_t>(packed[words]);
    }
    if constexpr (Block::has_offset) {
      at<Half>(field_bytes)[row] = fields.minimum_scale;
    }
    if constexpr (!ScaledFormat<Block>) {
      at<Scale>(sizeof(Block) - sizeof(Scale))[row] = fields.scale;
    }
  }

 private:
  static constexpr int scale_count = ScaledFormat<Block> ? 0 : Block::has_offset ? 2 : 1;
  static constexpr int field_bytes = sizeof(Block) - sizeof(Scale) * scale_count;
  static constexpr int words = field_bytes / 4;
  static constexpr int run_groups = 32 / Block::group_weights;
  static constexpr bool has_sign_words = signs == Signs::each_weight || signs == Signs::even;
  /// Even signs leave the top of their word to the run's first scale.
  static constexpr int spare_groups = signs == Signs::even ? 1 : 0;
  static constexpr int index_bits = [] {
    if constexpr (CodebookFormat<Block>) {
      return std::countr_zero(Block::codebook.size());
    } else {
      return 16;
    }
  }();

  using Indices = BitField<index_bits, runs * run_words, 0, words, true>;
  static constexpr int low_end = Indices::end;
  static constexpr int sign_count = has_sign_words               ? Block::block_weights
                                    : signs == Signs::each_octet ? runs * 4
                                    : signs == Signs::each_group ? runs
                                                                 : 0;
  using SharedSigns = BitField<1, sign_count, low_end, words>;
  using Scales = BitField<Block::group_scale.bits, Block::groups - runs * spare_groups,
                          SharedSigns::end, words>;
  using Minima = BitField<Block::has_offset ? 4 : 0, Block::groups, Scales::end, words>;
  static_assert(Minima::end == field_bytes * 8);

  static constexpr unsigned low_shift(unsigned quad) {
    constexpr unsigned half_quads = word_quads / 2;
    return quad / half_quads % 2 * Order::half_stride + quad % half_quads * 2;
  }

  /// An octet's signs are four bits apart.
  static constexpr unsigned sign_shift(unsigned quad) {
    return quad % 2 * Order::half_stride + quad / 2;
  }

  static constexpr void pack_codes(const typename Block::Fields& fields, int run,
                                   std::uint32_t* packed) {
    std::uint32_t sign_word = 0;
    for (int quad = 0; quad < 8; ++quad) {
      if constexpr (CodebookFormat<Block>) {
        const std::uint32_t four = packed_field<4>(fields.signs, run * 8 + quad);
        sign_word |= Order::arrange((four * 0x00204081U) & 0x01010101U) << sign_shift(quad);
      } else {
        const std::uint8_t* own = &fields.codes[run * 32 + quad * 4];
        const std::uint32_t codes =
            Order::arrange(own[0] | own[1] << 8 | own[2] << 16 | own[3] << 24);
        packed[run * run_words + quad / word_quads] |= low_codes(codes, 0) << low_shift(quad);
        sign_word |= ((codes >> low_bits) & Order::ones) << sign_shift(quad);
      }
    }
    if constexpr (CodebookFormat<Block>) {
      for (int pair = run * run_words; pair < (run + 1) * run_words; ++pair) {
        Indices::insert(packed, pair,
                        fields.indices[2 * pair] | fields.indices[2 * pair + 1] << 16);
      }
    }
    if constexpr (signs == Signs::even) {
      // Each nibble becomes the sum of those up to it, so the last is zero and one shift undoes it.
      sign_word ^= sign_word << 4;
      sign_word ^= sign_word << 8;
      sign_word ^= sign_word << 16;
    }
    if constexpr (has_sign_words) {
      packed[low_end / 32 + run] = sign_word;
    } else {
      for (int index = run * sign_count / runs; index < (run + 1) * sign_count / runs; ++index) {
        SharedSigns::insert(packed, index,
                            fields.signs[signs == Signs::each_octet ? index : run * 4]);
      }
    }
  }

  static constexpr void pack_scales(const typename Block::Fields& fields, int run,
                                    std::uint32_t* packed) {
    for (int part = 0; part < run_groups; ++part) {
      const int group = run * run_groups + part;
      const std::uint32_t code = fields.group_scales[group];
      if (part < spare_groups) {
        packed[low_end / 32 + run] |= code << 28;
      } else {
        Scales::insert(packed, group - (run + 1) * spare_groups, code);
      }
      Minima::insert(packed, group, fields.group_minima[group]);
    }
  }

  // NOLINTBEGIN(bugprone-casting-through-void): CUDA calls these only if they are constexpr.
  /// The column of values that starts `offset` bytes into each row.
  template <typename Value>
  [[nodiscard]] constexpr const Value* at(int offset) const {
    return static_cast<const Value*>(static_cast<const void*>(&bytes_[offset * rows]));
  }
  template <typename Value>
  constexpr Value* at(int offset) {
    return static_cast<Value*>(static_cast<void*>(&bytes_[offset * rows]));
  }
  // NOLINTEND(bugprone-casting-through-void)

  alignas(16) std::array<std::byte, sizeof(Block) * rows> bytes_;
};

}  // namespace kamerton::quant
