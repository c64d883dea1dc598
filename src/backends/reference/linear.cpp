#include "backends/reference/linear.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::reference {
namespace {

using Matrix = std::vector<std::vector<double>>;

double activate(Nonlinearity nonlinearity, double x) {
  if (nonlinearity == Nonlinearity::silu) {
    return x / (1 + std::exp(-x));
  }
  const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return x / 2 * (1 + std::tanh(inner));
}

/// weights * input + bias, for each input.
Matrix project(const Projection& projection, const Matrix& inputs, int threads) {
  // A few weight rows at a time are decoded once, and stay cached while every input passes by.
  constexpr int panel_rows = 16;
  const Tensor& weights = projection.weights;
  const auto rows = static_cast<int>(weights.rows());
  Matrix results(inputs.size(), std::vector<double>(rows));
  parallel_for(divide_up(rows, panel_rows), threads, [&](int panel_index) {
    const int first = panel_index * panel_rows;
    Matrix panel;
    for (int row = first; row < std::min(rows, first + panel_rows); ++row) {
      panel.push_back(
          decoded(weights.format, weights.row(row), static_cast<int>(weights.columns())));
    }
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      for (std::size_t i = 0; i < panel.size(); ++i) {
        const double bias = projection.bias.empty() ? 0 : projection.bias[first + i];
        results[input][first + i] = dot(panel[i], inputs[input]) + bias;
      }
    }
  });
  return results;
}

/// Column `column` of the output, given a row's projections side by side.
double finish(const LinearOp& op, std::span<const double> projected, int column, float previous) {
  if (op.epilogue == Epilogue::gate) {
    return activate(op.nonlinearity, projected[column]) * projected[projected.size() / 2 + column];
  }
  return op.epilogue == Epilogue::add ? previous + projected[column] : projected[column];
}

}  // namespace

void embed(const EmbedOp& op, std::span<const Token> tokens, Rows output) {
  KAMERTON_ASSERT(std::ssize(tokens) == output.count());
  for (int row = 0; row < output.count(); ++row) {
    KAMERTON_ASSERT(tokens[row] >= 0 && tokens[row] < op.table.rows());
    decode_weights(op.table.format, op.table.row(tokens[row]), output[row]);
    for (float& value : output[row]) {
      value *= op.scale;
    }
  }
}

void linear(const LinearOp& op, Rows input, Rows output, int threads) {
  if (input.count() == 0) {
    return;
  }
  Matrix inputs(input.count());
  for (int row = 0; row < input.count(); ++row) {
    inputs[row] = normalized(input[row], op.norm);
  }
  Matrix projected(input.count());
  for (const Projection& projection : op.projections) {
    const Matrix part = project(projection, inputs, threads);
    for (int row = 0; row < input.count(); ++row) {
      projected[row].insert(projected[row].end(), part[row].begin(), part[row].end());
    }
  }
  for (int row = 0; row < output.count(); ++row) {
    for (int column = 0; column < output.width; ++column) {
      float& value = output[row][column];
      value = static_cast<float>(finish(op, projected[row], column, value));
    }
  }
}

}  // namespace kamerton::reference
