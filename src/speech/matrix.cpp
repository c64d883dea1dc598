// The weights lie in panels of 32 outputs, each as [input][32], so a panel is read in order and
// stays in the cache for all the rows. A tile of three rows by four vectors keeps its sums in
// registers, and so does twelve multiply-adds for seven loads.

#include "speech/matrix.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::speech {
namespace {

constexpr std::size_t panel_outputs = 32;
constexpr std::size_t tile_rows = 3;
constexpr std::size_t tile_vectors = 4;

struct Product {
  const float* panels;
  std::size_t inputs;
  std::size_t outputs;
  const float* rows;
  std::size_t stride;
  std::size_t count;
  float* sums;
};

template <typename Vector, std::size_t Rows>
[[gnu::always_inline]] inline void multiply_tile(const Product& product, std::size_t first_row,
                                                 std::size_t first_output) {
  constexpr std::size_t lanes = sizeof(Vector) / sizeof(float);
  const std::size_t within = first_output % panel_outputs;
  const float* weights = product.panels + (first_output - within) * product.inputs + within;
  const float* rows = product.rows + first_row * product.stride;
  Vector sums[Rows][tile_vectors]{};  // NOLINT(modernize-avoid-c-arrays): they stay in registers.
  for (std::size_t input = 0; input < product.inputs; ++input, weights += panel_outputs) {
#pragma GCC unroll 4
    for (std::size_t part = 0; part < tile_vectors; ++part) {
      Vector some;
      std::memcpy(&some, weights + part * lanes, sizeof(some));
#pragma GCC unroll 3
      for (std::size_t row = 0; row < Rows; ++row) {
        sums[row][part] += some * rows[row * product.stride + input];
      }
    }
  }
  for (std::size_t row = 0; row < Rows; ++row) {
    std::array<float, tile_vectors * lanes> values;
    for (std::size_t part = 0; part < tile_vectors; ++part) {
      const Vector sum = sums[row][part];
      std::memcpy(&values[part * lanes], &sum, sizeof(sum));
    }
    float* target = product.sums + (first_row + row) * product.outputs + first_output;
    const std::size_t count = std::min(values.size(), product.outputs - first_output);
    for (std::size_t index = 0; index < count; ++index) {
      target[index] += values[index];
    }
  }
}

template <typename Vector>
[[gnu::always_inline]] inline void multiply_tiles(const Product& product) {
  constexpr std::size_t tile_outputs = tile_vectors * sizeof(Vector) / sizeof(float);
  for (std::size_t output = 0; output < product.outputs; output += tile_outputs) {
    std::size_t row = 0;
    for (; row + tile_rows <= product.count; row += tile_rows) {
      multiply_tile<Vector, tile_rows>(product, row, output);
    }
    for (; row < product.count; ++row) {
      multiply_tile<Vector, 1>(product, row, output);
    }
  }
}

#ifdef __x86_64__
[[gnu::target("avx2,fma")]] void multiply_with_avx2(const Product& product) {
  using Eight [[gnu::vector_size(32)]] = float;
  multiply_tiles<Eight>(product);
}
#endif

void multiply(const Product& product) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    multiply_with_avx2(product);
    return;
  }
#endif
  using Four [[gnu::vector_size(16)]] = float;
  multiply_tiles<Four>(product);
}

}  // namespace

Matrix::Matrix(std::span<const float> weights, std::size_t inputs)
    : inputs_(inputs),
      outputs_(weights.size() / inputs),
      panels_(divide_up(outputs_, panel_outputs) * panel_outputs * inputs) {
  for (std::size_t output = 0; output < outputs_; ++output) {
    const std::size_t within = output % panel_outputs;
    for (std::size_t input = 0; input < inputs; ++input) {
      panels_[(output - within) * inputs + input * panel_outputs + within] =
          weights[output * inputs + input];
    }
  }
}

void Matrix::multiply_add(std::span<const float> rows, std::size_t stride,
                          std::span<float> sums) const {
  const std::size_t count = sums.size() / outputs_;
  KAMERTON_ASSERT(count == 0 || (count - 1) * stride + inputs_ <= rows.size());
  multiply({panels_.data(), inputs_, outputs_, rows.data(), stride, count, sums.data()});
}

}  // namespace kamerton::speech
