#pragma once

#include <algorithm>

#include "backends/cpu/kernels/product_support.h"

/// Products in single precision, for float weights and for both halves of attention. Sixteen-bit
/// elements are widened in registers, once for a whole tile of tokens.
namespace kamerton::cpu::KAMERTON_ISA {

/// A matrix whose rows are adjacent in memory, 16 at a time. Strides count elements. Any type with
/// these `rows`, `columns`, `address` and `load` can stand in for it.
template <typename Element>
struct FloatPanels {
  const Element* elements;
  std::size_t panel_stride;
  std::size_t column_stride;
  int rows;  ///< Whole panels.
  int columns;

  [[nodiscard]] const Element* address(unsigned strip, int column) const {
    return elements + strip / panel_strips * panel_stride + strip % panel_strips * lanes +
           column * column_stride;
  }
  [[nodiscard]] Floats load(int strip, int column) const {
    return load_floats(address(strip, column));
  }
};

/// One row of floats for each token.
template <typename Float>
struct TokenRows {
  Float* first;
  std::size_t stride;

  Float* operator[](int token) const { return first + token * stride; }
};

/// Where a product's sums go.
struct SumRows : TokenRows<float> {
  bool accumulates = true;  ///< Otherwise they replace what is there.
};

template <int Strips, int Tokens, typename Matrix>
[[gnu::noinline, gnu::flatten]] void add_float_tile(const Matrix& matrix, int first_strip,
                                                    TokenRows<const float> inputs, SumRows outputs,
                                                    std::ptrdiff_t prefetch_bytes) {
  // Restating the alignment lets the compiler share addresses and scales between strips.
  const unsigned first = first_strip / unsigned{Strips} * Strips;
  Tile<Floats, Strips, Tokens> sums;
  clear(sums);
  for (int column = 0; column < matrix.columns; ++column) {
    std::array<Floats, Strips> weights;
    KAMERTON_UNROLL
    for (int strip = 0; strip < Strips; ++strip) {
      weights[strip] = matrix.load(first + strip, column);
      if (strip % panel_strips == 0) {
        const void* address = matrix.address(first + strip, column);
        __builtin_prefetch(static_cast<const std::byte*>(address) + prefetch_bytes, 0, 2);
      }
    }
    for_each_in(sums, [&](int token, int strip, Floats& sum) {
      sum += weights[strip] * inputs[token][column];
    });
  }
  for_each_in(sums, [&](int token, int strip, Floats sum) {
    float* address = outputs[token] + (first + strip) * lanes;
    store(address, outputs.accumulates ? load_floats(address) + sum : sum);
  });
}

/// Multiplies the inputs by the matrix. Memory `prefetch_bytes` past each element is asked for
/// meanwhile.
template <typename Matrix>
void add_float_products(const Matrix& matrix, int tokens, TokenRows<const float> inputs,
                        SumRows outputs, std::ptrdiff_t prefetch_bytes) {
  const auto add_strips = [&](auto strips, int first_strip) {
    for (int token = 0; token < tokens; token += float_tile_tokens) {
      with_constant<float_tile_tokens>(tokens - token, [&](auto count) {
        add_float_tile<strips(), count()>(matrix, first_strip, {inputs[token], inputs.stride},
                                          {{outputs[token], outputs.stride}, outputs.accumulates},
                                          token == 0 ? prefetch_bytes : 0);
      });
    }
  };
  const int strips = matrix.rows / lanes;
  int strip = 0;
  if (tokens == 1) {
    // One token needs more strips than a tile has to hide the latency of its sums.
    constexpr int wide = std::min(8, +band_strips);
    for (; strip + wide <= strips; strip += wide) {
      add_float_tile<wide, 1>(matrix, strip, inputs, outputs, prefetch_bytes);
    }
  }
  for (; strip + tile_strips <= strips; strip += tile_strips) {
    add_strips(std::integral_constant<int, tile_strips>{}, strip);
  }
  if constexpr (panel_strips % tile_strips != 0) {
    for (; strip + 2 <= strips; strip += 2) {
      add_strips(std::integral_constant<int, 2>{}, strip);
    }
    if (strip < strips) {
      add_strips(std::integral_constant<int, 1>{}, strip);
    }
  }
}

inline void copy_input(const float* row, int columns, PreparedInput input) {
  for (int first = 0; first < columns; first += span_columns) {
    std::memcpy(span_at<float>(input, first / span_columns), row + first,
                sizeof(float) * std::min(columns - first, +span_columns));
  }
}

template <typename Element>
FloatPanels<Element> panels_of(const Band& band, int first_column, int columns) {
  return {reinterpret_cast<const Element*>(band.first_panel) + first_column * panel_rows,
          band.panel_stride / sizeof(Element), panel_rows, band_rows, columns};
}

template <typename Element>
void multiply_floats(const ProductTask& task) {
  for (int first = 0; first < task.band.columns; first += span_columns) {
    const int columns = std::min(task.band.columns - first, +span_columns);
    const float* inputs = span_at<float>(task.input, first / span_columns);
    add_float_products(panels_of<Element>(task.band, first, columns), task.tokens,
                       {inputs, span_columns},
                       {{task.sums, band_rows}, task.accumulate || first > 0}, task.prefetch_bytes);
  }
}

template <typename Element>
void read_float_row(const Band& band, int row, float* weights) {
  const FloatPanels<Element> panels = panels_of<Element>(band, 0, band.columns);
  for (int column = 0; column < band.columns; ++column) {
    weights[column] = panels.load(row / lanes, column)[row % lanes];
  }
}

template <typename Element>
FormatKernels float_kernels() {
  return {{sizeof(float) * span_columns, copy_input, multiply_floats<Element>},
          read_float_row<Element>};
}

}  // namespace kamerton::cpu::KAMERTON_ISA
