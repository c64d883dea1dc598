#pragma once

#include <cstddef>
#include <vector>

#include "formats/tensor.h"

namespace kamerton::test {

/// A matrix in the card's layout, written bit by bit from its description in kernels/tile.cuh.
struct Tiles {
  explicit Tiles(const Tensor& matrix);

  int column_tiles;
  int tile_bytes;
  std::vector<std::byte> bytes;
};

}  // namespace kamerton::test
