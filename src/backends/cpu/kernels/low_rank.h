#pragma once

#include "backends/cpu/kernels/float_product.h"

/// An adapter's two thin products, in single precision.
///
/// `down` has too few rows to fill a band, so it stays row by row, and a vector runs along the
/// columns. A tile of rows and tokens widens each weight once, and sums across lanes only at its
/// end. `up` lies in bands like any matrix, and adds to that matrix's sums while they are in the
/// cache.
namespace kamerton::cpu::KAMERTON_ISA {

/// With `reduce_rows`, this fills 16 registers.
inline constexpr int reduce_tokens = 3;

template <typename Element, int Tokens>
[[gnu::flatten]] void reduce_tile(const ReduceTask& task, int first_token) {
  const int columns = task.columns;
  const float* inputs = task.inputs + static_cast<std::size_t>(first_token) * columns;
  // A short tile repeats its last row.
  std::array<const Element*, reduce_rows> rows;
  for (int row = 0; row < reduce_rows; ++row) {
    rows[row] = reinterpret_cast<const Element*>(task.weights) +
                static_cast<std::size_t>(row < task.rows ? row : task.rows - 1) * columns;
  }
  Tile<Floats, reduce_rows, Tokens> sums;
  clear(sums);
  int column = 0;
  for (; column + lanes <= columns; column += lanes) {
    KAMERTON_UNROLL
    for (int row = 0; row < reduce_rows; ++row) {
      const Floats weights = load_floats(rows[row] + column);
      KAMERTON_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        sums[token][row] += weights * load_floats(inputs + token * columns + column);
      }
    }
  }
  if (const int left = columns - column; left > 0) {
    for_each_in(sums, [&](int token, int row, Floats& sum) {
      Element padded[lanes]{};
      std::memcpy(padded, rows[row] + column, sizeof(Element) * left);
      sum += load_floats(padded) * load_some(inputs + token * columns + column, left);
    });
  }
  for_each_in(sums, [&](int token, int row, Floats sum) {
    if (row < task.rows) {
      task.outputs[(first_token + token) * task.output_stride + row] = sum_of(sum);
    }
  });
}

template <typename Element>
void reduce_to_rank(const ReduceTask& task) {
  for (int token = 0; token < task.tokens; token += reduce_tokens) {
    with_constant<reduce_tokens>(task.tokens - token,
                                 [&](auto count) { reduce_tile<Element, count()>(task, token); });
  }
}

template <typename Element>
void expand_from_rank(const ExpandTask& task) {
  add_float_products(panels_of<Element>(task.band, 0, task.band.columns), task.tokens,
                     {task.inputs, task.input_stride}, {{task.sums, band_rows}},
                     task.prefetch_bytes);
}

}  // namespace kamerton::cpu::KAMERTON_ISA
