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

/// Picks one at a time, so that even NaN scores give distinct results.
std::vector<int> best_of(std::vector<int> left, std::span<const double> ranks, int count) {
  std::vector<int> chosen;
  while (std::ssize(chosen) < count) {
    const auto best = std::ranges::max_element(left, {}, [&](int index) { return ranks[index]; });
    chosen.push_back(*best);
    left.erase(best);
  }
  return chosen;
}

std::vector<int> numbers(int first, int count) {
  std::vector<int> result(count);
  std::iota(result.begin(), result.end(), first);
  return result;
}

/// The experts of the best groups, in ascending order.
std::vector<int> eligible(const RouteGroups& groups, std::span<const double> ranks) {
  const int size = static_cast<int>(ranks.size()) / groups.count;
  std::vector<double> group_ranks(groups.count);
  for (int group = 0; groups.count > 1 && group < groups.count; ++group) {
    for (const int expert : best_of(numbers(group * size, size), ranks, groups.summed)) {
      group_ranks[group] += ranks[expert];
    }
  }
  const std::vector<int> best = best_of(numbers(0, groups.count), group_ranks, groups.used);
  std::vector<int> experts = numbers(0, static_cast<int>(ranks.size()));
  std::erase_if(experts, [&](int expert) { return std::ranges::count(best, expert / size) == 0; });
  return experts;
}

std::vector<int> choose(const RouteOp& op, std::vector<double> ranks) {
  for (std::size_t expert = 0; expert < op.choice_bias.size(); ++expert) {
    ranks[expert] += op.choice_bias[expert];
  }
  return best_of(eligible(op.groups, ranks), ranks, op.used);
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
  const Matrix gates =
      op.gated() ? project(expert_of(op.gate, op.gate_bias, expert), inputs, threads) : Matrix();
  Matrix hidden = project(expert_of(op.up, op.up_bias, expert), inputs, threads);
  for (std::size_t row = 0; row < hidden.size(); ++row) {
    for (std::size_t i = 0; i < hidden[row].size(); ++i) {
      double& value = hidden[row][i];
      value = op.gated() ? join(op, gates[row][i], value) : activate(op.nonlinearity, value);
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
  std::vector<std::vector<Use>> uses(op.up.shape[2]);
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
