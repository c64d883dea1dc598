#pragma once

#include "backends/cpu/kernels/vector.h"

/// Reading the coded formats: see formats/quant/coded_panel.h.
namespace kamerton::cpu::KAMERTON_ISA {

/// The codebook entries of one block of a strip, a pair to a lane.
using StripEntries = std::array<Words, span_runs * run_quads / 2>;

/// Replaces each 16-bit index with its entry. Plain loads are faster at this than any gather.
template <std::size_t Size>
[[gnu::noinline]] void look_up_entries(const std::array<std::uint16_t, Size>& codebook,
                                       Words* pairs, int count) {
  for (Words* vector = pairs; vector < pairs + count; ++vector) {
    if constexpr (Size <= most_permuted_shorts) {
      *vector = permute_shorts<Size>(codebook.data(), *vector);
    } else {
      auto* bytes = reinterpret_cast<std::byte*>(vector);
      KAMERTON_UNROLL
      for (int offset = 0; offset < vector_bytes; offset += 4) {
        const auto indices = load<std::uint32_t>(bytes + offset);
        std::uint32_t entries = codebook[indices & 0xFFFFU] | codebook[indices >> 16] << 16;
        asm("" : "+r"(entries));  // Or the compiler builds a vector, lane by lane.
        std::memcpy(bytes + offset, &entries, sizeof(entries));
      }
    }
  }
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
  [[gnu::always_inline]] void unpack(float* steps, float* offsets, StripEntries& entries) const {
    if constexpr (Block::groups == 1) {
      store(steps, block_scale());
    } else {
      unpack_groups(*this, steps, offsets, entries);
    }
  }

  /// A quad of levels, plus `stored_zero`.
  [[nodiscard, gnu::always_inline]] Words values(const StripEntries& entries, unsigned run,
                                                 unsigned quad) const {
    const unsigned index = run * Panel::run_words + quad / Panel::word_quads;
    Words codes = Panel::low_codes(
        quant::CodebookFormat<Block> ? interleave(entries[index]) : word(index), quad);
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
      static constexpr auto codebook = quant::arrange_codebook<Block>({0, 2, 1, 3});
      look_up_entries(codebook, entries.data(), pairs);
    }
    const Floats scale = strip.block_scale();
    constexpr int run_groups = Block::groups / Panel::runs;
    constexpr quant::GroupScales rule = Block::group_scale;
    const Floats first = scale * (rule.first * rule.unit);
    const Floats stride = scale * (rule.stride * rule.unit);
    const Floats minimum =
        Block::has_offset ? -widen_halves(strip.panel_.minimum_scale(strip.first_row_)) : scale;
    KAMERTON_UNROLL
    for (int group = 0; group < Block::groups; ++group) {
      const Words code = Panel::scale_code(strip, group / run_groups, group % run_groups);
      store(steps + group * band_rows, to_floats(as<Ints>(code)) * stride + first);
      if constexpr (Block::has_offset) {
        store(offsets + group * band_rows,
              minimum * to_floats(as<Ints>(Panel::minimum_code(strip, group))));
      }
    }
  }

  /// Moves a pair's first entry to the low nibbles, and its second to the high ones.
  [[gnu::always_inline]] static Words interleave(Words pair) {
    const Words changes = (pair ^ pair >> 12) & 0x0000F0F0U;
    return pair ^ changes ^ changes << 12;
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
