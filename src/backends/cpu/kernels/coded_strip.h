#pragma once

#include "backends/cpu/kernels/vector.h"

/// Reading the coded formats: see formats/quant/coded_panel.h.
namespace kamerton::cpu::KAMERTON_ISA {

/// The codebook entries of one block of a strip, a pair to a lane. Each byte is a column, with the
/// first entry in its low nibble and the second in its high one.
using StripEntries = std::array<Words, span_runs * run_quads / 2>;

/// What a codebook's entries add to a pair, as its first and as its second.
template <quant::CodebookFormat Block>
inline constexpr auto spread_codebook = [] {
  const auto entries = quant::arrange_codebook<Block>({0, 2, 1, 3});
  std::array<std::array<std::uint32_t, Block::codebook.size()>, 2> tables{};
  for (std::size_t index = 0; index < entries.size(); ++index) {
    tables[0][index] = (entries[index] | std::uint32_t{entries[index]} << 12) & 0x0F0F0F0FU;
    tables[1][index] = tables[0][index] << 4;
  }
  return tables;
}();

/// Replaces each pair of 16-bit indices with its entries.
template <quant::CodebookFormat Block>
[[gnu::noinline]] void look_up_entries(Words* pairs, int count) {
  constexpr std::size_t size = Block::codebook.size();
  for (Words* vector = pairs; vector < pairs + count; ++vector) {
    if constexpr (size <= most_permuted_shorts) {
      static constexpr auto codebook = quant::arrange_codebook<Block>({0, 2, 1, 3});
      const Words halves = permute_shorts<size>(codebook.data(), *vector);
      const Words changes = (halves ^ halves >> 12) & 0x0000F0F0U;
      *vector = halves ^ changes ^ changes << 12;
    } else {
      // Plain loads are faster at this than any gather.
      const auto& [first, second] = spread_codebook<Block>;
      auto* bytes = reinterpret_cast<std::byte*>(vector);
      KAMERTON_UNROLL
      for (int offset = 0; offset < vector_bytes; offset += 4) {
        const auto indices = load<std::uint32_t>(bytes + offset);
        std::uint32_t entries = first[indices & 0xFFFFU] | second[indices >> 16];
        asm("" : "+r"(entries));  // Or the compiler builds a vector, lane by lane.
        std::memcpy(bytes + offset, &entries, sizeof(entries));
      }
    }
  }
}

/// See GroupScales. A normal number's fields only move, and its exponent's bias goes from 7 to 127.
[[gnu::always_inline]] inline Floats widen_e4m3(Ints codes) {
  return codes < 8 ? to_floats(codes) * 0x1p-9F : as<Floats>((codes << 20) + (120 << 23));
}

/// One block of each row of a strip.
template <quant::CodedFormat Block>
class CodedStrip {
 public:
  using Panel = PanelOf<Block>;

  CodedStrip(const Panel& panel, unsigned first_row) : panel_(panel), first_row_(first_row) {}

  [[nodiscard, gnu::always_inline]] Words word(unsigned index) const {
    return load<Words>(panel_.word(index, first_row_));
  }
  [[nodiscard, gnu::always_inline]] Words tail() const {
    return widen_shorts(panel_.tail(first_row_));
  }

  /// Writes each group's step and offset, `band_rows` apart, and looks up any codebook entries.
  /// Only a scaled format reads the `band_scales`, from row `band_row` on.
  [[gnu::always_inline]] void unpack(const float* band_scales, int band_row, float* steps,
                                     float* offsets, StripEntries& entries) const {
    if constexpr (Block::group_scale.floating) {
      const Floats scale = load_floats(band_scales + band_row) * Block::group_scale.unit;
      KAMERTON_UNROLL
      for (int group = 0; group < Block::groups; ++group) {
        store(steps + group * band_rows, widen_e4m3(scale_code(group)) * scale);
      }
    } else if constexpr (Block::group_scale.bits == 0) {
      const Floats scale = block_scale();
      KAMERTON_UNROLL
      for (int group = 0; group < Block::groups; ++group) {
        store(steps + group * band_rows, scale);
      }
    } else {
      unpack_groups(*this, steps, offsets, entries);
    }
  }

  /// A quad of levels, plus `stored_zero`.
  [[nodiscard, gnu::always_inline]] Words values(const StripEntries& entries, unsigned run,
                                                 unsigned quad) const {
    if constexpr (Panel::low_bits == 0) {
      static_assert(stored_levels[0] == 0 && stored_levels[1] == 2);
      return Panel::template sign_codes<1>(*this, run, quad);
    }
    const unsigned index = run * Panel::run_words + quad / Panel::word_quads;
    Words codes =
        Panel::low_codes(quant::CodebookFormat<Block> ? entries[index] : word(index), quad);
    if constexpr (Panel::signs != quant::Signs::none) {
      codes |= Panel::template sign_codes<Panel::low_bits>(*this, run, quad);
    }
    if constexpr (Block::bits == quant::code_bits<Block>) {
      return codes;
    } else {
      return look_up_bytes(stored_levels.data(), codes);
    }
  }

 private:
  static constexpr auto stored_levels = [] {
    std::array<std::int8_t, 16> levels{};
    for (std::size_t code = 0; code < Block::levels.size(); ++code) {
      levels[code] = static_cast<std::int8_t>(Block::levels[code] + stored_zero<Block>);
    }
    return levels;
  }();

  /// Out of line, which costs little beside its work and keeps the kernels quick to compile.
  [[gnu::noinline]] static void unpack_groups(const CodedStrip strip, float* steps, float* offsets,
                                              StripEntries& entries) {
    if constexpr (quant::CodebookFormat<Block>) {
      constexpr int pairs = Panel::runs * Panel::run_words;
      KAMERTON_UNROLL
      for (int index = 0; index < pairs; ++index) {
        entries[index] = Panel::index_pair(strip, index);
      }
      look_up_entries<Block>(entries.data(), pairs);
    }
    const Floats scale = strip.block_scale();
    constexpr quant::GroupScales rule = Block::group_scale;
    const Floats first = scale * (rule.first * rule.unit);
    const Floats stride = scale * (rule.stride * rule.unit);
    const Floats minimum =
        Block::has_offset ? -widen_halves(strip.panel_.minimum_scale(strip.first_row_)) : scale;
    KAMERTON_UNROLL
    for (int group = 0; group < Block::groups; ++group) {
      store(steps + group * band_rows, to_floats(strip.scale_code(group)) * stride + first);
      if constexpr (Block::has_offset) {
        store(offsets + group * band_rows,
              minimum * to_floats(as<Ints>(Panel::minimum_code(strip, group))));
      }
    }
  }

  [[nodiscard, gnu::always_inline]] Ints scale_code(int group) const {
    constexpr int run_groups = Block::groups / Panel::runs;
    return as<Ints>(Panel::scale_code(*this, group / run_groups, group % run_groups));
  }

  [[nodiscard, gnu::always_inline]] Floats block_scale() const {
    if constexpr (std::is_same_v<typename Block::Scale, Half>) {
      return widen_halves(panel_.scale(first_row_));
    } else {
      const Ints exponent = widen_bytes(panel_.scale(first_row_)) & 0xFF;
      return as<Floats>(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    }
  }

  const Panel& panel_;
  unsigned first_row_;
};

}  // namespace kamerton::cpu::KAMERTON_ISA
