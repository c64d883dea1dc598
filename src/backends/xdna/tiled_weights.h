#pragma once

#include <cstdint>
#include <vector>

#include "backends/offload.h"
#include "backends/xdna/kernel.h"

namespace kamerton::xdna {

/// Matrices stacked into one, cut into the design's tiles, and padded with zeros.
class TiledWeights {
 public:
  struct Tile {
    Buffer lines;
    std::vector<float> scales;  ///< Of each line.
  };

  static std::uint64_t bytes_for(const Design& design, MatrixOffload::Matrices matrices);

  TiledWeights(const Design& design, const Kernel& kernel, MatrixOffload::Matrices matrices,
               int threads);

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] int row_tiles() const { return row_tiles_; }
  [[nodiscard]] int column_tiles() const { return column_tiles_; }
  [[nodiscard]] const Tile& tile(int row_tile, int column_tile) const {
    return tiles_[row_tile * column_tiles_ + column_tile];
  }

 private:
  void encode(const Design& design, MatrixOffload::Matrices matrices, int row_tile);

  int rows_;
  int columns_;
  int row_tiles_;
  int column_tiles_;
  std::vector<Tile> tiles_;
};

}  // namespace kamerton::xdna
