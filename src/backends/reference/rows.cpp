#include "backends/reference/rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/overloaded.h"

namespace kamerton::reference {
namespace {

std::vector<double> standardized(const NormOp& op, std::span<const float> stretch) {
  std::vector<double> values = normalized(stretch, {});
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / op.length();
  for (double& value : values) {
    value -= op.centered ? mean : 0;
  }
  normalize(values, {std::vector<float>(values.size(), 1), op.norm.epsilon});
  return values;
}

/// Row `index` of Sylvester's matrix, times a block.
double walsh_sum(unsigned index, std::span<const double> block) {
  double sum = 0;
  for (unsigned column = 0; column < block.size(); ++column) {
    sum += std::popcount(index & column) % 2 == 0 ? block[column] : -block[column];
  }
  return sum;
}

double share_of(const SpreadOp& op, const Operands& rows, int row, std::size_t stream) {
  const std::size_t width = rows(op.input).width;
  const auto learned = [&](const LearnedShares& shares) {
    const std::span<const float> source = rows(shares.source)[row];
    const auto weights = std::span(shares.weights).subspan(stream * source.size(), source.size());
    return 2 * sigmoid(dot(normalized(weights, {}), normalized(source, {})));
  };
  const auto matched = [&](MatchedShares shares) {
    const auto own = [&](ActivationId id) {
      return normalized(rows(id)[row].subspan(stream * width, width), {});
    };
    const double match = dot(own(shares.keys), own(shares.queries)) / std::sqrt(width);
    const double sign = match > 0 ? 1 : match < 0 ? -1 : 0;
    return sigmoid(sign * std::sqrt(std::max<double>(std::abs(match), MatchedShares::least)));
  };
  return std::visit(Overloaded{[](EqualShares) { return 1.0; }, learned, matched}, op.shares);
}

}  // namespace

void norm(const NormOp& op, Rows input, Rows output) {
  for (int row = 0; row < input.count(); ++row) {
    for (int first = 0; first < input.width; first += op.length()) {
      const std::vector<double> values = standardized(op, input[row].subspan(first, op.length()));
      for (int i = first; i < first + op.length(); ++i) {
        const double bias = op.bias.empty() ? 0 : op.bias[i];
        const double earlier = op.accumulates ? static_cast<double>(op.kept) * output[row][i] : 0;
        output[row][i] = static_cast<float>(values[i - first] * op.norm.weight[i] + bias + earlier);
      }
    }
  }
}

void hadamard(const HadamardOp& op, Rows input, Rows output) {
  for (int row = 0; row < input.count(); ++row) {
    const std::vector<double> normal = normalized(input[row], op.norm);
    std::vector<double> values(input.width);
    for (int i = 0; i < input.width; ++i) {
      values[i] =
          normal[op.sources.empty() ? i : op.sources[i]] * (op.before.empty() ? 1 : op.before[i]);
    }
    for (int i = 0; i < input.width; ++i) {
      const int index = i % op.block;
      const double sum = walsh_sum(index, std::span(values).subspan(i - index, op.block));
      output[row][i] =
          static_cast<float>(sum / std::sqrt(op.block) * (op.after.empty() ? 1 : op.after[i]));
    }
  }
}

void mix(Rows input, Rows gates, Rows output) {
  for (int row = 0; row < output.count(); ++row) {
    for (int column = 0; column < output.width; ++column) {
      double sum = 0;
      for (int i = column; i < input.width; i += output.width) {
        sum += sigmoid(gates[row][i]) * input[row][i];
      }
      output[row][column] = static_cast<float>(sum);
    }
  }
}

void spread(const SpreadOp& op, const Operands& rows) {
  const Rows input = rows(op.input);
  for (int row = 0; row < input.count(); ++row) {
    const Rows streams{rows(op.output)[row], input.width};
    for (int stream = 0; stream < op.streams; ++stream) {
      const double share = share_of(op, rows, row, stream);
      for (int i = 0; i < input.width; ++i) {
        const double earlier = op.accumulates ? streams[stream][i] : 0;
        streams[stream][i] = static_cast<float>(earlier + share * input[row][i]);
      }
    }
  }
}

}  // namespace kamerton::reference
