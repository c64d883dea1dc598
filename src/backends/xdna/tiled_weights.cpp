#include "backends/xdna/tiled_weights.h"

#include <algorithm>

#include "backends/xdna/encoding.h"
#include "base/arithmetic.h"
#include "base/parallel_for.h"

namespace kamerton::xdna {
namespace {

int count_rows(MatrixOffload::Matrices matrices) {
  std::int64_t rows = 0;
  for (const Tensor* matrix : matrices) {
    rows += matrix->rows();
  }
  return static_cast<int>(rows);
}

void decode_row(MatrixOffload::Matrices matrices, std::int64_t row, std::span<float> values) {
  while (row >= matrices.front()->rows()) {
    row -= matrices.front()->rows();
    matrices = matrices.subspan(1);
  }
  matrices.front()->decode_row(row, values);
}

}  // namespace

std::uint64_t TiledWeights::bytes_for(const Design& design, MatrixOffload::Matrices matrices) {
  const std::uint64_t lines = round_up(count_rows(matrices), design.rows) *
                              divide_up(matrices.front()->columns(), design.columns);
  return lines * (design.line_bytes() + sizeof(float));
}

TiledWeights::TiledWeights(const Design& design, const Kernel& kernel,
                           MatrixOffload::Matrices matrices, int threads)
    : rows_(count_rows(matrices)),
      columns_(static_cast<int>(matrices.front()->columns())),
      row_tiles_(divide_up(rows_, design.rows)),
      column_tiles_(divide_up(columns_, design.columns)),
      tiles_(row_tiles_ * column_tiles_) {
  for (Tile& tile : tiles_) {
    tile = {kernel.allocate(Operand::weights), std::vector<float>(design.rows)};
  }
  parallel_for(row_tiles_, threads, [&](int row_tile) { encode(design, matrices, row_tile); });
  for (Tile& tile : tiles_) {
    tile.lines.send();
  }
}

void TiledWeights::encode(const Design& design, MatrixOffload::Matrices matrices, int row_tile) {
  LineEncoder encoder(design);
  std::vector<float> values(columns_);
  const int first_row = row_tile * design.rows;
  for (int line = 0; line < std::min(design.rows, rows_ - first_row); ++line) {
    decode_row(matrices, first_row + line, values);
    for (int column_tile = 0; column_tile < column_tiles_; ++column_tile) {
      const int first = column_tile * design.columns;
      Tile& tile = tiles_[row_tile * column_tiles_ + column_tile];
      tile.scales[line] = encoder.encode(
          std::span(values).subspan(first, std::min(design.columns, columns_ - first)),
          &tile.lines.bytes()[line * design.line_bytes()]);
    }
  }
}

}  // namespace kamerton::xdna
