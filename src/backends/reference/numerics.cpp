#include "backends/reference/numerics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace kamerton::reference {

double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

double silu(double x) {
  return x * sigmoid(x);
}

double softplus(double x) {
  return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
}

double activate(Nonlinearity nonlinearity, double x) {
  if (nonlinearity == Nonlinearity::silu) {
    return silu(x);
  }
  if (nonlinearity == Nonlinearity::squared_relu) {
    return x < 0 ? 0 : x * x;
  }
  if (nonlinearity == Nonlinearity::gelu_erf) {
    return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  }
  const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return x / 2 * (1 + std::tanh(inner));
}

double dot(std::span<const double> left, std::span<const double> right) {
  // Separate sums let the processor overlap the additions.
  constexpr std::size_t lanes = 8;
  std::array<double, lanes> sums{};
  const std::size_t whole = left.size() / lanes;
  for (std::size_t step = 0; step < whole; ++step) {
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      sums[lane] += left[step * lanes + lane] * right[step * lanes + lane];
    }
  }
  double sum = std::accumulate(sums.begin(), sums.end(), 0.0);
  for (std::size_t i = whole * lanes; i < left.size(); ++i) {
    sum += left[i] * right[i];
  }
  return sum;
}

void normalize(std::span<double> values, const RmsNorm& norm) {
  const double mean_square = dot(values, values) / static_cast<double>(values.size());
  const double root = std::sqrt(mean_square + norm.epsilon);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = values[i] / root * norm.weight[i];
  }
}

std::vector<double> normalized(std::span<const float> values, const std::optional<RmsNorm>& norm) {
  std::vector<double> result(values.begin(), values.end());
  if (norm) {
    normalize(result, *norm);
  }
  return result;
}

Matrix normalized(Rows rows, const std::optional<RmsNorm>& norm) {
  Matrix result(rows.count());
  for (int row = 0; row < rows.count(); ++row) {
    result[row] = normalized(rows[row], norm);
  }
  return result;
}

std::vector<double> decoded(WeightFormat format, std::span<const std::byte> packed, int count) {
  std::vector<float> values(count);
  decode_weights(format, packed, values);
  return {values.begin(), values.end()};
}

std::vector<double> decoded(const Tensor& tensor, int row) {
  std::vector<float> values(tensor.columns());
  tensor.decode_row(row, values);
  return {values.begin(), values.end()};
}

}  // namespace kamerton::reference
