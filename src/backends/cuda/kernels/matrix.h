#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/kernels/limits.h"
#include "backends/cuda/runtime.h"
#include "base/arithmetic.h"
#include "formats/quant/weight_format.h"

namespace kamerton::cuda {

/// Rows of halves or floats are padded with zeros to whole 16-byte loads.
constexpr int padded_width(int columns) {
  return round_up(columns, 8);
}

/// Weights on the device: the one copy that decode, batches, prefill and Embed all read.
///
/// A quantised matrix is [row tile][column tile] of the tiles in tile.cuh, padded with zeros. A
/// float one is plain rows of `padded_width` values.
struct Matrix {
  std::byte* data = nullptr;
  WeightFormat format = WeightFormat::f32;
  int rows = 0;
  int columns = 0;
  int tile_bytes = 0;  ///< 0 for a float matrix.
  bool coded = false;  ///< Its tiles are those of coded_tile.cuh.

  [[nodiscard]] constexpr bool quantized() const { return tile_bytes != 0; }
  [[nodiscard]] constexpr int row_tiles() const { return divide_up(rows, tile_rows); }
  [[nodiscard]] constexpr int column_tiles() const { return divide_up(columns, tile_columns); }
  [[nodiscard]] constexpr std::byte* tile(int row_tile, int column_tile = 0) const {
    return data + static_cast<std::size_t>(row_tile * column_tiles() + column_tile) * tile_bytes;
  }
};

inline std::size_t stored_bytes(const Matrix& matrix) {
  return matrix.quantized()
             ? static_cast<std::size_t>(matrix.tile_bytes) * matrix.row_tiles() *
                   matrix.column_tiles()
             : packed_bytes(matrix.format, padded_width(matrix.columns)) * matrix.rows;
}

/// Consecutive rows of a matrix.
struct RowRange {
  int first = 0;
  int count = 0;
};

/// Fills rows of a matrix from their bytes as in the file. The range starts at a tile's edge, and
/// has one `scale`: see Tensor::scales.
void repack(Stream& stream, const Matrix& matrix, RowRange rows, const std::byte* file_rows,
            float scale);

/// Writes rows as `padded_width` halves each.
void expand_to_halves(Stream& stream, const Matrix& matrix, RowRange rows, std::byte* halves);

/// Output row i becomes, or has added to it, table[indices[i]] * scale + bias.
struct Lookup {
  Matrix table;
  float scale = 1;
  const float* bias = nullptr;
  bool accumulates = false;
  float* output = nullptr;
};

void embed(Stream& stream, const Lookup& lookup, const std::int32_t* indices, int count);

}  // namespace kamerton::cuda
