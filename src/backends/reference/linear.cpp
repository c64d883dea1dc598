#include "backends/reference/linear.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/parallel_for.h"

namespace kamerton::reference {
namespace {

/// Column `column` of the output, given a row's projections side by side.
double finish(const LinearOp& op, std::span<const double> projected, int column, float previous) {
  if (op.epilogue == Epilogue::gate) {
    return activate(op.nonlinearity, projected[column]) * projected[projected.size() / 2 + column];
  }
  if (op.epilogue == Epilogue::activate) {
    return activate(op.nonlinearity, projected[column]);
  }
  return op.epilogue == Epilogue::add ? previous + projected[column] : projected[column];
}

/// Adds the term's result to `sums`, given what its `down` made of the row.
void add_term(const LowRankTerm& term, const Segment& segment, const std::vector<double>& reduced,
              std::span<double> sums) {
  const double scale = static_cast<double>(segment.scale_of(term.adapter)) * term.factor;
  for (std::size_t i = 0; scale != 0 && i < sums.size(); ++i) {
    sums[i] += scale * dot(decoded(term.up, i), reduced);
  }
}

}  // namespace

Matrix project(const Projection& projection, const Matrix& inputs, int threads) {
  if (inputs.empty()) {
    return {};
  }
  // A few weight rows at a time are decoded once, and stay cached while every input passes by.
  constexpr int panel_rows = 16;
  const Tensor& weights = projection.weights;
  const auto rows = static_cast<int>(weights.rows());
  Matrix results(inputs.size(), std::vector<double>(rows));
  parallel_for(divide_up(rows, panel_rows), threads, [&](int panel_index) {
    const int first = panel_index * panel_rows;
    Matrix panel;
    for (int row = first; row < std::min(rows, first + panel_rows); ++row) {
      panel.push_back(decoded(weights, row));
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

void embed(const EmbedOp& op, const Batch& batch, Rows output) {
  KAMERTON_ASSERT(std::ssize(batch.tokens) == output.count());
  const auto row_of = [&](const Tensor& table, int index) {
    KAMERTON_ASSERT(index >= 0 && index < table.rows());
    return decoded(table, index);
  };
  for (const Segment& segment : batch.segments) {
    for (int offset = 0; offset < segment.rows; ++offset) {
      const int row = segment.first_row + offset;
      std::vector<double> token = row_of(op.table, batch.tokens[row]);
      for (const LowRankTerm& term : op.terms) {
        add_term(term, segment, row_of(term.down, batch.tokens[row]), token);
      }
      const std::vector<double> position = op.positions
                                               ? row_of(*op.positions, segment.position + offset)
                                               : std::vector<double>(output.width);
      for (int i = 0; i < output.width; ++i) {
        const double bias = op.bias.empty() ? 0 : op.bias[i];
        const double earlier = op.accumulates ? output[row][i] : 0;
        output[row][i] = static_cast<float>(token[i] * op.scale + position[i] + bias + earlier);
      }
    }
  }
}

void unfold(const UnfoldOp& op, const Batch& batch, Rows input, Rows output) {
  for (const Segment& segment : batch.segments) {
    KAMERTON_ASSERT(segment.position == 0);
    const std::ptrdiff_t width = input.width;
    const auto values = input.values.subspan(segment.first_row * width, segment.rows * width);
    for (int row = 0; row < segment.rows; ++row) {
      for (int column = 0; column < output.width; ++column) {
        const std::ptrdiff_t index = row * width - op.before + column;
        output[segment.first_row + row][column] =
            index >= 0 && index < std::ssize(values) ? values[index] : 0;
      }
    }
  }
}

void linear(const LinearOp& op, const Batch& batch, bool on_outputs, Rows input, Rows factors,
            Rows output, int threads) {
  const Matrix inputs = normalized(input, op.norm);
  Matrix projected(input.count());
  for (const Projection& projection : op.projections) {
    Matrix part = project(projection, inputs, threads);
    for (const LowRankTerm& term : projection.terms) {
      const Matrix reduced = project({term.down}, inputs, threads);
      for (int row = 0; row < input.count(); ++row) {
        add_term(term, batch.segment_of(on_outputs ? batch.outputs[row].row : row), reduced[row],
                 part[row]);
      }
    }
    for (int row = 0; row < input.count(); ++row) {
      projected[row].insert(projected[row].end(), part[row].begin(), part[row].end());
    }
  }
  for (int row = 0; row < output.count(); ++row) {
    for (int column = 0; column < output.width; ++column) {
      float& value = output[row][column];
      const double factor = op.factors ? factors[row][op.factors->first + column] : 1;
      value = static_cast<float>(finish(op, projected[row], column, value) * factor);
    }
  }
}

}  // namespace kamerton::reference
