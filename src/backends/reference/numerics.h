#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "program/ops.h"

namespace kamerton::reference {

/// The rows of an activation that take part in a step.
struct Rows {
  std::span<float> values;
  int width = 0;

  [[nodiscard]] int count() const { return static_cast<int>(std::ssize(values) / width); }
  [[nodiscard]] std::span<float> operator[](std::ptrdiff_t row) const {
    return values.subspan(row * width, width);
  }
};

/// Gives the same rows of any activation.
using Operands = std::function<Rows(ActivationId)>;

using Matrix = std::vector<std::vector<double>>;

double sigmoid(double x);
double silu(double x);
double softplus(double x);
double activate(Nonlinearity nonlinearity, double x);
/// Over the length of `left`.
double dot(std::span<const double> left, std::span<const double> right);

void normalize(std::span<double> values, const RmsNorm& norm);
/// `values` in double, normalised if there is a norm.
std::vector<double> normalized(std::span<const float> values, const std::optional<RmsNorm>& norm);
Matrix normalized(Rows rows, const std::optional<RmsNorm>& norm);

std::vector<double> decoded(WeightFormat format, std::span<const std::byte> packed, int count);
std::vector<double> decoded(const Tensor& tensor, int row);

}  // namespace kamerton::reference
