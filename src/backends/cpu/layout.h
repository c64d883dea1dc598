#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "formats/quant/all.h"
#include "formats/quant/coded_panel.h"

/// How weights lie in memory, for every instruction set.
///
/// A *panel* interleaves 16 rows so that each vector lane is one output row, and nothing is ever
/// summed across lanes. Quantised rows are interleaved by *quads*, the four consecutive weights
/// that one lane of an 8-bit dot product takes. A *band* is four panels: the rows of one task.
namespace kamerton::cpu {

inline constexpr int panel_rows = 16;
inline constexpr int band_panels = 4;
inline constexpr int band_rows = panel_rows * band_panels;

/// Inputs are quantised in *runs* of 32 columns, and products advance by *spans* of 256.
inline constexpr int run_columns = 32;
inline constexpr int run_quads = run_columns / 4;
inline constexpr int span_columns = 256;
inline constexpr int span_runs = span_columns / run_columns;

inline constexpr int cache_line_bytes = 64;

/// Stores `Quads` quads of `Bits`-bit numbers with no gaps, as planes that are 8, 4, 2 or 1 bits
/// wide. Each plane of a quad comes back with one shift and one mask.
template <int Bits, int Quads>
struct BitPlanes {
  static constexpr int words = Bits * Quads / 8;
  static constexpr int width = std::bit_floor(unsigned{Bits});
  static constexpr int quads_per_word = 8 / width;
  static constexpr std::uint32_t mask = ((1U << width) - 1) * 0x01010101U;
  static_assert(Quads % quads_per_word == 0);

  /// Adds quad `index` to `packed`, which starts as zeros.
  static void insert(std::uint32_t* packed, int index, std::uint32_t quad) {
    packed[index / quads_per_word] |= (quad & mask) << (index % quads_per_word * width);
    if constexpr (Bits > width) {
      BitPlanes<Bits - width, Quads>::insert(packed + Quads / quads_per_word, index, quad >> width);
    }
  }

  /// Quad `index`, from the words or vectors of words that `word(i)` gives.
  template <int LowBit = 0, int FirstWord = 0>
  [[gnu::always_inline]] static auto extract(const auto& word, int index) {
    const auto packed = word(FirstWord + index / quads_per_word);
    const int shift = index % quads_per_word * width - LowBit;
    const auto plane = (shift >= 0 ? packed >> shift : packed << -shift) & (mask << LowBit);
    if constexpr (Bits > width) {
      using Rest = BitPlanes<Bits - width, Quads>;
      constexpr int next_word = FirstWord + Quads / quads_per_word;
      return plane | Rest::template extract<LowBit + width, next_word>(word, index);
    } else {
      return plane;
    }
  }
};

/// The bits that a format's group scales and negated group offsets need. Eight holds any, signed.
template <typename Block>
inline constexpr int group_scale_bits = 8;
template <>
inline constexpr int group_scale_bits<quant::Q4_K> = 6;
template <>
inline constexpr int group_scale_bits<quant::Q5_K> = 6;

/// What is added to a stored value. Bytes stay signed, and narrower values start at zero.
template <typename Block>
inline constexpr int stored_zero = Block::bits == 8 ? 0 : Block::zero;

/// One block of each row of a panel. It is the size of the blocks it was made from.
template <typename Block>
struct PanelBlock {
  static constexpr int runs = Block::block_weights / run_columns;
  /// Scales, then offsets if the format has them.
  static constexpr int kinds = Block::has_offset ? 2 : 1;
  static constexpr int group_quads = Block::groups / 4;

  using GroupPlanes = BitPlanes<group_scale_bits<Block>, group_quads * kinds>;
  using ValuePlanes = BitPlanes<Block::bits, run_quads>;

  static constexpr int first_word_of(int run) {
    return GroupPlanes::words + run * ValuePlanes::words;
  }

  std::array<std::array<Half, panel_rows>, kinds> scales;
  /// The group scales, the negated group offsets, then the values of each run.
  std::array<std::array<std::uint32_t, panel_rows>, GroupPlanes::words + runs * ValuePlanes::words>
      words;
};

template <typename Block>
using PanelOf = std::conditional_t<quant::CodedFormat<Block>,
                                   quant::CodedPanel<quant::HeldAs<Block>, quant::ByteOrder>,
                                   PanelBlock<Block>>;

/// A band of a repacked matrix. A quantised panel is a row of PanelOf<Block>, and a float panel is
/// [column][panel_rows]. Each panel is followed in memory by the same panel of the next band, so a
/// thread that walks through bands reads four unbroken streams.
struct Band {
  const std::byte* first_panel = nullptr;
  std::size_t panel_stride = 0;
  int columns = 0;
  const float* scales = nullptr;  ///< In a scaled format, that of each row's matrix.
};

}  // namespace kamerton::cpu
