#pragma once

#include <algorithm>

#include "backends/cpu/kernels/vector.h"
#include "backends/cuda/kernels/limits.h"
#include "formats/quant/coded_panel.h"

/// Reading the tiles of kernels/tile.cuh and kernels/coded_tile.cuh with AVX2. A vector's lanes are
/// the eight rows of a *strip*, and each does what a lane of the card does for its row.
///
/// A reader covers one quad. `values` gives a block's 32 values, each plus `stored_zero`.
namespace kamerton::cpu::KAMERTON_ISA {

inline constexpr int quad_blocks = 4;
using BlockValues = std::array<Words, 8>;

/// Each row's four words of a plane.
using Plane = std::array<Words, 4>;
inline constexpr int plane_bytes = 16 * cuda::tile_rows;

[[gnu::always_inline]] inline Plane load_plane(const std::byte* first_row) {
  const auto* rows = reinterpret_cast<const __m128i*>(first_row);
  const auto pair = [rows](int row) { return _mm256_loadu2_m128i(rows + row + 4, rows + row); };
  const __m256i first_low = _mm256_unpacklo_epi32(pair(0), pair(1));
  const __m256i first_high = _mm256_unpackhi_epi32(pair(0), pair(1));
  const __m256i second_low = _mm256_unpacklo_epi32(pair(2), pair(3));
  const __m256i second_high = _mm256_unpackhi_epi32(pair(2), pair(3));
  return {as<Words>(_mm256_unpacklo_epi64(first_low, second_low)),
          as<Words>(_mm256_unpackhi_epi64(first_low, second_low)),
          as<Words>(_mm256_unpacklo_epi64(first_high, second_high)),
          as<Words>(_mm256_unpackhi_epi64(first_high, second_high))};
}

/// Half `index` of each lane.
[[gnu::always_inline]] inline Floats widen_half(Words pairs, int index) {
  const auto own = as<__m256i>(index == 0 ? pairs & 0xFFFFU : pairs >> 16);
  return _mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(own), _mm256_extracti128_si256(own, 1)));
}

[[gnu::always_inline]] inline Floats fused(Floats left, Floats right, Floats addend) {
  return _mm256_fmadd_ps(left, right, addend);
}

template <typename Block>
class QuadStrip {
 public:
  /// The card widens values to the top of a byte, which makes its sums this many bits larger.
  static constexpr int widening = 8 - Block::bits;

  [[gnu::always_inline]] QuadStrip(const std::byte* tile, int first_row, int quad)
      : rows_(tile + first_row * 16), quad_(quad) {
    const std::byte* planes = rows_ + scale_planes;
    const Plane first = load_plane(planes);
    if constexpr (Block::block_weights == 32) {
      const Plane second = Block::has_offset ? load_plane(planes + plane_bytes) : first;
      KAMERTON_UNROLL
      for (int group = 0; group < groups; ++group) {
        steps_[group] = widen_half(first[quad * 2 + group / 2], group % 2);
        offsets_[group] = widen_half(second[quad * 2 + group / 2], group % 2);
      }
    } else if constexpr (Block::has_offset) {
      const Words own = first[1 + quad];
      const Words minima = (first[3] >> (4 * quad) & 0x0F0F0F0FU) | (own >> 2 & 0x30303030U);
      KAMERTON_UNROLL
      for (int group = 0; group < groups; ++group) {
        steps_[group] = widen_half(first[0], 0) * to_floats(as<Ints>(own >> (8 * group) & 63U));
        offsets_[group] =
            -widen_half(first[0], 1) * to_floats(as<Ints>(minima >> (8 * group) & 63U));
      }
    } else {
      const Floats factor = widen_halves(tile + scale_planes + plane_bytes + first_row * 2);
      KAMERTON_UNROLL
      for (int group = 0; group < groups; ++group) {
        const Words scales = first[quad * 2 + group / 4];
        steps_[group] = factor * to_floats(as<Ints>(scales << (24 - group % 4 * 8)) >> 24);
      }
    }
  }

  [[nodiscard, gnu::always_inline]] Floats step(int group) const { return steps_[group]; }
  [[nodiscard, gnu::always_inline]] Floats offset(int group) const { return offsets_[group]; }

  [[nodiscard, gnu::always_inline]] BlockValues values(int block) const {
    const int index = quad_ * quad_blocks + block;
    if constexpr (Block::bits == 8) {
      const Plane low = load_plane(rows_ + 2 * index * plane_bytes);
      const Plane high = load_plane(rows_ + (2 * index + 1) * plane_bytes);
      return {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    } else {
      constexpr int extra_bits = Block::bits - 4;
      constexpr std::uint32_t ones = 0x01010101U;
      const Plane nibbles = load_plane(rows_ + index * plane_bytes);
      const Plane extra =
          extra_bits > 0 ? load_plane(rows_ + (8 + index * extra_bits / 4) * plane_bytes) : nibbles;
      BlockValues values;
      KAMERTON_UNROLL
      for (int four = 0; four < 8; ++four) {
        const int half = four / 4;
        // Flipping a centred value's sign adds its zero.
        const Words stored = nibbles[four % 4] ^ (Block::has_offset ? 0 : 0x88 * ones);
        values[four] = (half == 0 ? stored << extra_bits : stored >> (4 - extra_bits)) &
                       (15 * ones << extra_bits);
        if constexpr (extra_bits == 1) {
          values[four] |= extra[block] >> four & ones;
        } else if constexpr (extra_bits == 2) {
          values[four] |= extra[block % 2 * 2 + half] >> (four % 4 * 2) & 3 * ones;
        }
      }
      return values;
    }
  }

 private:
  static constexpr int groups = quad_blocks * 32 / Block::group_weights;
  static constexpr int scale_planes = cuda::tile_rows * cuda::tile_columns * Block::bits / 8;

  const std::byte* rows_;
  int quad_;
  std::array<Floats, groups> steps_;
  std::array<Floats, groups> offsets_;
};

template <quant::CodedFormat Block>
class QuadStrip<Block> {
  using Panel = quant::CodedPanel<Block, quant::NibbleOrder>;
  static constexpr int block_groups = 32 / Block::group_weights;

 public:
  static constexpr int widening = 0;

  [[gnu::always_inline]] QuadStrip(const std::byte* tile, int first_row, int quad)
      : panels_(reinterpret_cast<const Panel*>(tile)), first_row_(first_row), quad_(quad) {}

  [[nodiscard, gnu::always_inline]] Floats step(int group) const {
    constexpr quant::GroupScales rule = Block::group_scale;
    const Run own = run_of(group / block_groups);
    if constexpr (rule.bits == 0) {
      return block_scale(own);
    } else {
      const Floats scale = block_scale(own);
      const Words code = Panel::scale_code(own, own.index, group % block_groups);
      if constexpr (rule.floating) {
        return widen_half(code << 7, 0) * (scale * (256 * rule.unit));
      } else {
        return fused(to_floats(as<Ints>(code)), scale * (rule.stride * rule.unit),
                     scale * (rule.first * rule.unit));
      }
    }
  }

  [[nodiscard, gnu::always_inline]] Floats offset(int group) const {
    const Run own = run_of(group / block_groups);
    const Words code = Panel::minimum_code(own, own.index * block_groups + group % block_groups);
    return -widen_halves(own.panel.minimum_scale(first_row_)) * to_floats(as<Ints>(code));
  }

  [[nodiscard, gnu::always_inline]] BlockValues values(int block) const {
    const Run own = run_of(block);
    BlockValues values;
    KAMERTON_UNROLL
    for (int four = 0; four < 8; ++four) {
      Words codes = low_codes(own, four);
      if constexpr (Panel::signs != quant::Signs::none) {
        codes |= Panel::template sign_codes<Panel::low_bits>(own, own.index, four);
      }
      // From a nibble each to a byte each.
      codes = as<Words>(
          _mm256_shuffle_epi8(as<__m256i>(codes | codes << 12),
                              _mm256_broadcastsi128_si256(_mm_setr_epi8(
                                  0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15))));
      values[four] = look_up_bytes(stored_levels.data(), codes & 0x0F0F0F0FU);
    }
    return values;
  }

 private:
  /// A run of 32 weights in each row, and what its panel's readers take.
  struct Run {
    const Panel& panel;
    unsigned first_row;
    unsigned index;

    [[nodiscard, gnu::always_inline]] Words word(unsigned number) const {
      return load<Words>(panel.word(number, first_row));
    }
    [[nodiscard, gnu::always_inline]] Words tail() const {
      return widen_shorts(panel.tail(first_row));
    }
  };

  [[nodiscard, gnu::always_inline]] Floats block_scale(const Run& run) const {
    if constexpr (quant::ScaledFormat<Block>) {
      return broadcast<Floats>(load<float>(panels_ + cuda::tile_columns / Block::block_weights));
    } else if constexpr (std::is_same_v<typename Block::Scale, Half>) {
      return widen_halves(run.panel.scale(first_row_));
    } else {
      // The least powers of two are subnormal, which the card flushes.
      return as<Floats>(maximum((widen_bytes(run.panel.scale(first_row_)) & 0xFF) - 1, Ints{})
                        << 23);
    }
  }

  [[nodiscard, gnu::always_inline]] Run run_of(int block) const {
    const unsigned number = quad_ * quad_blocks + block;
    return {panels_[number / Panel::runs], first_row_, number % Panel::runs};
  }

  [[gnu::always_inline]] static Words low_codes(const Run& run, unsigned four) {
    const unsigned index = run.index * Panel::run_words + four / Panel::word_quads;
    if constexpr (Panel::low_bits == 0) {
      return Words{};
    } else if constexpr (quant::CodebookFormat<Block>) {
      constexpr unsigned entry_quads = Block::entry_weights / 4;
      const Words pair = Panel::index_pair(run, index);
      const Words entries = four / entry_quads % 2 == 0 ? pair & 0xFFFFU : pair >> 16;
      return Panel::low_codes(
          as<Words>(_mm256_i32gather_epi32(wide_codebook().data(), as<__m256i>(entries), 4)),
          four % entry_quads);
    } else {
      return Panel::low_codes(run.word(index), four);
    }
  }

  [[gnu::always_inline]] static const auto& wide_codebook() {
    static constexpr auto wide = [] {
      std::array<int, Block::codebook.size()> entries{};
      std::ranges::copy(quant::arrange_codebook<Block>({0, 1, 2, 3}), entries.begin());
      return entries;
    }();
    return wide;
  }

  static constexpr auto stored_levels = [] {
    std::array<std::int8_t, 16> levels{};
    for (std::size_t code = 0; code < Block::levels.size(); ++code) {
      levels[code] = static_cast<std::int8_t>(Block::levels[code] + stored_zero<Block>);
    }
    return levels;
  }();

  const Panel* panels_;
  unsigned first_row_;
  unsigned quad_;
};

}  // namespace kamerton::cpu::KAMERTON_ISA
