#include "backends/cuda/tiles.h"

#include <cstring>

#include "backends/cuda/kernels/limits.h"
#include "base/arithmetic.h"
#include "formats/quant/all.h"
#include "formats/quant/coded_panel.h"

namespace kamerton::test {
namespace {

using cuda::tile_columns;
using cuda::tile_rows;

/// One row's 16 bytes in each plane of a tile.
struct RowPlanes {
  std::byte* tile;
  int row;

  /// Counts bits through the row's planes, from plane `first`.
  void put(int first, int bit, int bits, unsigned value) const {
    for (int index = bit; index < bit + bits; ++index, value >>= 1U) {
      tile[((first + index / 128) * tile_rows + row) * 16 + index % 128 / 8] |=
          std::byte((value & 1U) << index % 8);
    }
  }
};

template <typename Block>
void store_values(const RowPlanes& planes, int first_column,
                  const typename Block::Unpacked& block) {
  constexpr int extra_bits = Block::bits == 8 ? 0 : Block::bits - 4;
  for (int index = 0; index < Block::block_weights; ++index) {
    const int column = first_column + index;
    const auto value = static_cast<std::uint8_t>(block.values[index]);
    const int run = column / 32;
    const int half = column / 16 % 2;
    if constexpr (Block::bits == 8) {
      planes.put(0, column * 8, 8, value);
    } else {
      planes.put(run, column % 16 * 8 + half * 4, 4, value >> extra_bits);
      const int four = column / 4 % 8;
      planes.put(8,
                 run * 32 * extra_bits + column % 4 * 8 +
                     (extra_bits == 1 ? four : half * 32 + four % 4 * 2),
                 extra_bits, value);
    }
  }
}

template <typename Block>
void store_scales(const RowPlanes& planes, int index, const typename Block::Unpacked& block) {
  constexpr int first = 2 * Block::bits;
  if constexpr (Block::block_weights == 32) {
    planes.put(first, index * 16, 16, block.scale.bits);
    planes.put(first + 1, index * 16, Block::has_offset ? 16 : 0, block.offset_scale.bits);
  } else if constexpr (Block::has_offset) {
    planes.put(first, 0, 16, block.scale.bits);
    planes.put(first, 16, 16, block.offset_scale.bits);
    for (int group = 0; group < 8; ++group) {
      const auto minimum = static_cast<unsigned>(-block.group_offsets[group]);
      planes.put(first, 32 + group * 8, 6, block.group_scales[group]);
      planes.put(first, 38 + group * 8, 2, minimum >> 4U);
      planes.put(first, 96 + group % 4 * 8 + group / 4 * 4, 4, minimum);
    }
  } else {
    for (int group = 0; group < 16; ++group) {
      planes.put(first, group * 8, 8, static_cast<std::uint8_t>(block.group_scales[group]));
    }
    std::memcpy(planes.tile + ((first + 1) * tile_rows * 16 + planes.row * 2), &block.scale, 2);
  }
}

template <typename Block>
void store_block(const RowPlanes& planes, int index, const Block& block, float matrix_scale) {
  if constexpr (quant::CodedFormat<Block>) {
    using Panel = quant::CodedPanel<quant::HeldAs<Block>, quant::NibbleOrder>;
    auto* panels = reinterpret_cast<Panel*>(planes.tile);
    panels[index].store(planes.row, block.split());
    if constexpr (quant::ScaledFormat<Block>) {
      *reinterpret_cast<float*>(panels + tile_columns / Block::block_weights) = matrix_scale;
    }
  } else if constexpr (Block::quantized) {
    store_values<Block>(planes, index * Block::block_weights, block.unpack());
    store_scales<Block>(planes, index, block.unpack());
  }
}

}  // namespace

Tiles::Tiles(const Tensor& matrix)
    : column_tiles(divide_up(static_cast<int>(matrix.columns()), tile_columns)),
      tile_bytes(cuda::tile_bytes_of(matrix.format)),
      bytes(matrix.rows() / tile_rows * column_tiles * tile_bytes) {
  quant::AllFormats::visit(matrix.format, [&]<typename Block>(std::type_identity<Block>) {
    constexpr int tile_blocks = tile_columns / Block::block_weights;
    for (int row = 0; row < matrix.rows(); ++row) {
      for (int index = 0; index < matrix.columns() / Block::block_weights; ++index) {
        Block block;
        std::memcpy(&block, &matrix.row(row)[index * sizeof(Block)], sizeof(Block));
        const std::size_t tile = row / tile_rows * column_tiles + index / tile_blocks;
        store_block({&bytes[tile * tile_bytes], row % tile_rows}, index % tile_blocks, block,
                    matrix.scale_of(row));
      }
    }
  });
}

}  // namespace kamerton::test
