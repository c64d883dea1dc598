#include "backends/xdna/double/array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <vector>

namespace xrt_double {
namespace {

constexpr std::size_t block_rows = 4;
constexpr std::size_t panel_columns = 32;
/// A float holds the sum of this many int8 products exactly.
constexpr std::size_t exact_depth = 1024;

struct alignas(64) PanelRow : std::array<float, panel_columns> {};

using Block = std::array<PanelRow, block_rows>;

float widen(std::int8_t value) {
  return value;
}

float widen(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16U);
}

#ifdef __x86_64__
[[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#endif
Block multiply_block(const float* a, std::size_t stride, const PanelRow* panel, std::size_t depth) {
  Block sums{};
  for (std::size_t index = 0; index < depth; ++index) {
    for (std::size_t row = 0; row < block_rows; ++row) {
#pragma omp simd
      for (std::size_t column = 0; column < panel_columns; ++column) {
        sums[row][column] += a[row * stride + index] * panel[index][column];
      }
    }
  }
  return sums;
}

template <typename Sum>
void add_block(const Block& sums, Sum* c, std::size_t stride) {
  for (std::size_t row = 0; row < block_rows; ++row) {
    for (std::size_t column = 0; column < panel_columns; ++column) {
      c[row * stride + column] += static_cast<Sum>(sums[row][column]);
    }
  }
}

template <typename Element, typename Sum>
void multiply_all(const Array& array, const Element* a, const Element* b, Sum* c) {
  const auto& [m, k, n, integers, b_column_major] = array;
  std::vector<float> left(m * k);
  std::transform(a, a + left.size(), left.begin(), [](Element value) { return widen(value); });
  const std::size_t depth_stride = b_column_major ? 1 : n;
  const std::size_t column_stride = b_column_major ? k : 1;
  std::vector<PanelRow> panel(k);
  std::fill_n(c, m * n, Sum{0});
  for (std::size_t first = 0; first < n; first += panel_columns) {
    // Trailing zeros are skipped, which spares the tests the time of padding.
    std::size_t depth = 0;
    for (std::size_t index = 0; index < k; ++index) {
      Element any = 0;
      for (std::size_t column = 0; column < panel_columns; ++column) {
        const Element value = b[index * depth_stride + (first + column) * column_stride];
        panel[index][column] = widen(value);
        any |= value;
      }
      depth = any != 0 ? index + 1 : depth;
    }
    for (std::size_t top = 0; top < m; top += block_rows) {
      for (std::size_t start = 0; start < depth; start += exact_depth) {
        const Block sums = multiply_block(&left[top * k + start], k, &panel[start],
                                          std::min(exact_depth, depth - start));
        add_block(sums, c + top * n + first, n);
      }
    }
  }
}

}  // namespace

void Array::multiply(const std::byte* a, const std::byte* b, std::byte* c) const {
  if (integers) {
    multiply_all(*this, reinterpret_cast<const std::int8_t*>(a),
                 reinterpret_cast<const std::int8_t*>(b), reinterpret_cast<std::int32_t*>(c));
  } else {
    multiply_all(*this, reinterpret_cast<const std::uint16_t*>(a),
                 reinterpret_cast<const std::uint16_t*>(b), reinterpret_cast<float*>(c));
  }
}

}  // namespace xrt_double
