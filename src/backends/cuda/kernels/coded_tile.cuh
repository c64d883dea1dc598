#pragma once

#include "backends/cuda/kernels/tile.cuh"
#include "formats/quant/coded_panel.h"

/// Tiles of the coded formats: panels (formats/quant/coded_panel.h) side by side.
///
/// A panel yields four codes as the four nibbles of a short, which is what the byte permutation
/// instruction takes as its selector. So the levels stay in registers, and one instruction looks up
/// four of eight. Codebooks are at most 4 KB, and stay in L1.
namespace kamerton::cuda {

template <quant::CodebookFormat Block>
static __device__ const auto codebook = quant::arrange_codebook<Block>({0, 1, 2, 3});

/// Four consecutive levels of a format, as signed bytes.
template <quant::CodedFormat Block, int First>
inline constexpr uint32_t level_word = [] {
  uint32_t word = 0;
  for (int i = 0; i < 4 && First + i < std::ssize(Block::levels); ++i) {
    word |= uint32_t{static_cast<std::uint8_t>(Block::levels[First + i])} << (8 * i);
  }
  return word;
}();

constexpr bool is_mirrored(const auto& levels) {
  bool mirrored = levels.size() == 16;
  for (std::size_t i = 0; mirrored && i < 8; ++i) {
    mirrored = levels[i] >= 0 && levels[8 + i] == -levels[i];
  }
  return mirrored;
}

/// The levels are eight magnitudes and then their negatives, as four-bit floats' are.
template <typename Block>
concept Mirrored = quant::CodedFormat<Block> && is_mirrored(Block::levels) && Block::signs
                   == quant::Signs::none;

/// Looks up four of eight levels, by the low nibbles of `selector`. One whose top bit is set gets
/// the level's sign instead: all ones, or zero.
template <quant::CodedFormat Block, int First>
__device__ uint32_t look_up(uint32_t selector) {
  uint32_t levels;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(levels)
      : "r"(level_word<Block, First>), "r"(level_word<Block, First + 4>), "r"(selector));
  return levels;
}

template <quant::CodedFormat Block>
struct Tile<Block> {
  using Panel = quant::CodedPanel<quant::HeldAs<Block>, quant::NibbleOrder>;

  static constexpr int scale_offset = tile_columns / Block::block_weights * sizeof(Panel);
  static constexpr int bytes = scale_offset + (quant::ScaledFormat<Block> ? tile_scale_bytes : 0);
  static constexpr bool is_signed = true;
  static constexpr bool plain_nibbles = false;
  static constexpr float unit = 1;
  static constexpr int groups_per_block = 32 / Block::group_weights;

  __device__ static void store(std::byte* tile, int row, int index, const Block& block) {
    reinterpret_cast<Panel*>(tile)[index].store(row, block.split());
  }
};

template <quant::CodedFormat Block>
class Quad<Block> {
  using Layout = Tile<Block>;
  using Panel = typename Layout::Panel;
  static constexpr bool whole_tile = Block::block_weights == tile_columns;

 public:
  Quad() = default;
  __device__ Quad(const std::byte* tile, int row, int quad)
      : panels_(reinterpret_cast<const Panel*>(tile) + quad * (quad_blocks / Panel::runs)),
        row_(row),
        first_run_(whole_tile ? (quad & 1U) * quad_blocks : 0) {
    if constexpr (quant::ScaledFormat<Block>) {
      matrix_scale_ = at<float>(tile, Layout::scale_offset);
    }
  }

  __device__ uint4 values(int block, int half) const {
    return {values(block, half, 0), values(block, half, 1), values(block, half, 2),
            values(block, half, 3)};
  }

  __device__ uint32_t values(int block, int half, int word) const {
    const unsigned four = half * 4 | (word & 3U);
    if constexpr (Mirrored<Block>) {
      const uint2 parts = signed_parts(block, four);
      return (parts.x + 0x80808080U - parts.y) ^ 0x80808080U;
    } else if constexpr (quant::code_bits<Block> < 4) {
      return look_up<Block, 0>(codes(block, four));
    } else {
      const uint32_t selector = codes(block, four);
      return __byte_perm(look_up<Block, 0>(selector), look_up<Block, 8>(selector ^ 0x8888),
                         mask_and_flip(selector >> 1, 0x4444, 0x3210));
    }
  }

  /// Four mirrored levels as the difference of two words, in each of which the others are zero.
  __device__ uint2 signed_parts(int block, unsigned four) const {
    static_assert(Panel::low_bits == 4 && Panel::word_quads == 2);
    const uint32_t word = row(block).word(run(block) * Panel::run_words + four / 2);
    const unsigned shift = four % 2 * 16;
    return {look_up<Block, 0>(word >> shift), look_up<Block, 0>((word ^ 0x88888888U) >> shift)};
  }

  /// Levels become 128ths, so that a step times 128 is far from the least half.
  __device__ uint2 weights(int block, int half, int word) const {
    const int group = group_of(block, half);
    const __half2 factor = __float2half2_rn(step(group) * 128);
    const __half2 addend = __float2half2_rn(offset(group));
    const uint32_t bytes = values(block, half, word);
    const auto convert = [&](int odd) {
      const __half2 biased = as_halves(mask_and_flip(bytes >> 8 * odd, 0x00FF00FFU, 0x48804880U));
      return as_word(__hfma2(__hsub2(biased, __float2half2_rn(9)), factor, addend));
    };
    return {convert(0), convert(1)};
  }

  __device__ float step(int group) const {
    constexpr quant::GroupScales rule = Block::group_scale;
    const int block = group / Layout::groups_per_block;
    const float scale = block_scale(block);
    if constexpr (rule.bits == 0) {
      return scale;
    } else {
      const uint32_t code =
          Panel::scale_code(row(block), run(block), group % Layout::groups_per_block);
      if constexpr (rule.floating) {
        // At the top of a half, whose exponent has 8 more bias, an E4M3 number is in 256ths.
        return widen(Half{static_cast<std::uint16_t>(code << 7)}) * (scale * (256 * rule.unit));
      } else {
        return fmaf(static_cast<float>(code), scale * (rule.stride * rule.unit),
                    scale * (rule.first * rule.unit));
      }
    }
  }

  __device__ float offset(int group) const {
    if constexpr (Block::has_offset) {
      const uint32_t code =
          Panel::minimum_code(row(0), first_run_ * Layout::groups_per_block | group);
      return -widen(*panels_->minimum_scale(row_)) * static_cast<float>(code);
    }
    return 0;
  }

  __device__ static constexpr int group_of(int block, int half) {
    return Layout::groups_per_block == 1 ? block : block * 2 + half;
  }

 private:
  /// What a panel's readers take.
  struct Row {
    const Panel* panel;
    unsigned index;

    constexpr uint32_t word(unsigned number) const { return *panel->word(number, index); }
    constexpr uint32_t tail() const { return *panel->tail(index); }
  };

  __device__ static float widen(Half scale) { return __half2float(__ushort_as_half(scale.bits)); }
  __device__ static float widen(quant::PowerOfTwo scale) { return scale.to_float(); }

  __device__ float block_scale(int block) const {
    if constexpr (quant::ScaledFormat<Block>) {
      return matrix_scale_;
    } else {
      return widen(*panel(block).scale(row_));
    }
  }

  __device__ const Panel& panel(int block) const {
    return panels_[whole_tile ? 0 : block / Panel::runs];
  }
  __device__ Row row(int block) const { return {&panel(block), row_}; }
  __device__ unsigned run(int block) const {
    return whole_tile ? first_run_ | block : block % Panel::runs;
  }

  /// Four of a block's 32 codes, in the low half of a word.
  __device__ uint32_t codes(int block, unsigned four) const {
    const unsigned index = run(block) * Panel::run_words + four / Panel::word_quads;
    uint32_t found = 0;
    if constexpr (quant::CodebookFormat<Block>) {
      constexpr unsigned entry_quads = Block::entry_weights / 4;
      const uint32_t pair = Panel::index_pair(row(block), index);
      const uint32_t entry = four / entry_quads % 2 == 0 ? pair & 0xFFFFU : pair >> 16;
      found = Panel::low_codes(uint32_t{__ldg(codebook<Block>.data() + entry)}, four % entry_quads);
    } else {
      found = Panel::low_codes(row(block).word(index), four);
    }
    if constexpr (Panel::signs != quant::Signs::none) {
      found |= Panel::template sign_codes<Panel::low_bits>(row(block), run(block), four);
    }
    return found;
  }

  const Panel* panels_;
  unsigned row_;
  unsigned first_run_;
  float matrix_scale_;
};

}  // namespace kamerton::cuda
