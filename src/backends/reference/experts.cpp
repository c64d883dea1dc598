#include "backends/reference/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/linear.h"
#include "base/error.h"

namespace kamerton::reference {
namespace {

std::vector<double> scores_of(RouteScores kind, std::vector<double> logits) {
  if (kind == RouteScores::sigmoid) {
    std::ranges::transform(logits, logits.begin(), sigmoid);
    return logits;
  }
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (double& value : logits) {
    value = std::exp(value - largest);
    total += value;
  }
  for (double& value : logits) {
    value /= total;
  }
  return logits;
}

/// Picks one at a time, so that even NaN scores give distinct experts.
std::vector<int> choose(const RouteOp& op, std::span<const double> scores) {
  const auto rank = [&](int expert) {
    return scores[expert] + (op.choice_bias.empty() ? 0 : op.choice_bias[expert]);
  };
  std::vector<int> left(scores.size());
  std::iota(left.begin(), left.end(), 0);
  std::vector<int> chosen;
  while (std::ssize(chosen) < op.used) {
    const auto best = std::ranges::max_element(left, {}, rank);
    chosen.push_back(*best);
    left.erase(best);
  }
  return chosen;
}

Projection expert_of(const Tensor& stack, const std::vector<float>& bias, int expert) {
  const std::int64_t rows = stack.shape[1];
  Projection projection{stack.slice(expert * rows, rows)};
  if (!bias.empty()) {
    projection.bias.assign(bias.begin() + expert * rows, bias.begin() + (expert + 1) * rows);
  }
  return projection;
}

double join(const ExpertsOp& op, double gate, double up) {
  if (!op.clamped) {
    return activate(op.nonlinearity, gate) * up;
  }
  const double limit = op.clamped->limit;
  gate = std::min(gate, limit);
  return gate * sigmoid(op.clamped->slope * gate) * (std::clamp(up, -limit, limit) + 1);
}

Matrix run_expert(const ExpertsOp& op, int expert, const Matrix& inputs, int threads) {
  const Matrix gates = project(expert_of(op.gate, op.gate_bias, expert), inputs, threads);
  Matrix hidden = project(expert_of(op.up, op.up_bias, expert), inputs, threads);
  for (std::size_t row = 0; row < hidden.size(); ++row) {
    for (std::size_t i = 0; i < hidden[row].size(); ++i) {
      hidden[row][i] = join(op, gates[row][i], hidden[row][i]);
    }
  }
  return project(expert_of(op.down, op.down_bias, expert), hidden, threads);
}

}  // namespace

void route(const RouteOp& op, Rows input, Rows output, int threads) {
  const Matrix inputs = normalized(input, op.norm);
  const Matrix logits = project({op.router, op.bias}, inputs, threads);
  const std::vector<double> shared_gate(op.shared_gate.begin(), op.shared_gate.end());
  for (int row = 0; row < input.count(); ++row) {
    const std::vector<double> scores = scores_of(op.scores, logits[row]);
    const std::vector<int> chosen = choose(op, scores);
    double total = 0;
    for (const int expert : chosen) {
      total += scores[expert];
    }
    const double factor = op.scale / (op.sum_epsilon ? total + *op.sum_epsilon : 1);
    for (int slot = 0; slot < op.used; ++slot) {
      const int expert = chosen[slot];
      const double own_scale = op.expert_scales.empty() ? 1 : op.expert_scales[expert];
      output[row][slot] = static_cast<float>(expert);
      output[row][op.used + slot] = static_cast<float>(scores[expert] * factor * own_scale);
    }
    output[row].back() =
        shared_gate.empty() ? 1 : static_cast<float>(sigmoid(dot(shared_gate, inputs[row])));
  }
}

void experts(const ExpertsOp& op, Rows residual, Rows routes, std::optional<Rows> shared,
             Rows output, int threads) {
  struct Use {
    int row;
    double weight;
  };
  const int used = routes.width / 2;
  std::vector<std::vector<Use>> uses(op.gate.shape[2]);
  for (int row = 0; row < residual.count(); ++row) {
    for (int slot = 0; slot < used; ++slot) {
      KAMERTON_ASSERT(routes[row][slot] >= 0 &&
                      routes[row][slot] < static_cast<float>(uses.size()));
      uses[static_cast<int>(routes[row][slot])].push_back({row, routes[row][used + slot]});
    }
  }

  Matrix sums = op.output ? Matrix(residual.count(), std::vector<double>(residual.width))
                          : normalized(residual, {});
  const auto accumulate = [&](const Use& use, const auto& values) {
    for (int i = 0; i < residual.width; ++i) {
      sums[use.row][i] += use.weight * values[i];
    }
  };
  for (int expert = 0; expert < std::ssize(uses); ++expert) {
    Matrix inputs;
    for (const Use& use : uses[expert]) {
      inputs.push_back(normalized(residual[use.row], op.norm));
    }
    const Matrix results = run_expert(op, expert, inputs, threads);
    for (std::size_t index = 0; index < results.size(); ++index) {
      accumulate(uses[expert][index], results[index]);
    }
  }
  for (int row = 0; row < residual.count(); ++row) {
    if (shared) {
      accumulate({row, routes[row].back()}, (*shared)[row]);
    }
    std::ranges::copy(sums[row], output[row].begin());
  }
}

}  // namespace kamerton::reference
