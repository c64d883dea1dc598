#include "backends/reference/recurrent.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/parallel_for.h"

namespace kamerton::reference {
namespace {

/// Convolves one token, and moves it into the history.
std::vector<double> convolve(const ChannelConv& conv, std::span<const float> input,
                             std::span<float> history, std::size_t dilation = 1) {
  const std::size_t channels = input.size();
  const std::size_t taps = conv.taps;
  std::vector<double> result(channels);
  for (std::size_t channel = 0; channel < channels; ++channel) {
    for (std::size_t tap = 0; tap < taps; ++tap) {
      const double value =
          tap + 1 < taps ? history[tap * dilation * channels + channel] : input[channel];
      result[channel] += value * conv.weights[channel * taps + tap];
    }
  }
  std::ranges::copy(history.subspan(channels), history.begin());
  std::ranges::copy(input, history.last(channels).begin());
  return result;
}

/// The convolution at one row of a whole sequence, with the middle tap on that row.
std::vector<double> convolve_centered(const ChannelConv& conv, Rows sequence, int row) {
  std::vector<double> result(sequence.width);
  for (int tap = 0; tap < conv.taps; ++tap) {
    const int source = row + tap - conv.taps / 2;
    if (source < 0 || source >= sequence.count()) {
      continue;
    }
    for (int channel = 0; channel < sequence.width; ++channel) {
      result[channel] +=
          double{sequence[source][channel]} * conv.weights[channel * conv.taps + tap];
    }
  }
  return result;
}

std::vector<double> unit_length(std::span<const double> head, double epsilon) {
  const double length = std::sqrt(dot(head, head) + epsilon);
  std::vector<double> result(head.size());
  std::ranges::transform(head, result.begin(), [&](double value) { return value / length; });
  return result;
}

/// matrix' * vector.
std::vector<double> recall(Rows matrix, std::span<const double> vector) {
  std::vector<double> result(matrix.width);
  for (int i = 0; i < matrix.count(); ++i) {
    const std::span<const float> row = matrix[i];
    for (int j = 0; j < matrix.width; ++j) {
      result[j] += vector[i] * row[j];
    }
  }
  return result;
}

/// One token of one value head. `mixed` is the token's queries, keys and values after silu(conv()).
void delta_step(const DeltaNetOp& op, std::size_t head, std::span<const float> input,
                std::span<const double> mixed, Rows memory, std::span<float> output) {
  const std::size_t key_width = op.key_width;
  const std::size_t value_width = op.value_width;
  const std::size_t key_head = op.key_head_of(static_cast<int>(head));
  const std::vector<double> query =
      unit_length(mixed.subspan(key_head * key_width, key_width), op.l2_epsilon);
  const std::vector<double> key =
      unit_length(mixed.subspan((op.key_heads + key_head) * key_width, key_width), op.l2_epsilon);
  const auto value = mixed.last(op.value_heads * value_width).subspan(head * value_width);
  const auto gate = input.subspan(mixed.size() + head * value_width);
  const double alpha = input.last(std::size_t{2} * op.value_heads)[head];
  const double beta = sigmoid(input.last(op.value_heads)[head]);
  const double decay = std::exp(op.decay_rate[head] * softplus(alpha + op.time_bias[head]));

  std::vector<double> change = recall(memory, key);
  for (std::size_t j = 0; j < value_width; ++j) {
    change[j] = beta * (value[j] - decay * change[j]);
  }
  for (int i = 0; i < op.key_width; ++i) {
    const std::span<float> row = memory[i];
    for (std::size_t j = 0; j < value_width; ++j) {
      row[j] = static_cast<float>(decay * row[j] + key[i] * change[j]);
    }
  }
  std::vector<double> result = recall(memory, query);
  for (double& element : result) {
    element /= std::sqrt(op.key_width);
  }
  normalize(result, op.output_norm);
  for (std::size_t j = 0; j < value_width; ++j) {
    const double factor = op.sigmoid_gates ? sigmoid(gate[j]) : silu(gate[j]);
    output[head * value_width + j] = static_cast<float>(result[j] * factor);
  }
}

/// One token of one head.
void scan_step(const ScanOp& op, int head, const Operands& rows, int row, Rows memory) {
  const auto from = [&](Columns columns, int first) {
    return rows(columns.activation)[row].subspan(columns.first + first);
  };
  const int group = head / (op.heads / op.groups);
  const auto values = from(op.values, head * op.head_width);
  const auto gates = from(op.gates, head * op.head_width);
  const auto b = from(op.selections, group * op.state_width);
  const auto c = from(op.selections, (op.groups + group) * op.state_width);
  const double step = softplus(double{from(op.steps, head).front()} + op.time_bias[head]);
  std::vector<double> decays(op.state_width);
  for (int n = 0; n < op.state_width; ++n) {
    const int rate = op.decays_by_head() ? head : head * op.state_width + n;
    decays[n] = std::exp(step * op.decay_rate[rate]);
  }
  const auto output = from({op.output}, head * op.head_width);
  for (int p = 0; p < op.head_width; ++p) {
    const std::span<float> state = memory[p];
    double sum = double{op.skip[head]} * values[p];
    for (int n = 0; n < op.state_width; ++n) {
      state[n] = static_cast<float>(state[n] * decays[n] + step * values[p] * b[n]);
      sum += double{state[n]} * c[n];
    }
    output[p] = static_cast<float>(sum * silu(gates[p]));
  }
}

std::uint64_t ngram_hash(const NgramOp& op, int n, Token token, std::span<const float> earlier) {
  std::uint64_t hash = static_cast<std::uint64_t>(token) * op.multipliers[0];
  bool cut = false;
  for (int k = 1; k < n; ++k) {
    const Token before = static_cast<Token>(earlier[earlier.size() - k]) - 1;
    cut = cut || before < 0 || before == op.separator;
    hash ^= static_cast<std::uint64_t>(cut ? op.separator : before) * op.multipliers[k];
  }
  return hash;
}

}  // namespace

void advance(const ShortConvOp& op, const Run& run) {
  const Rows input = run.rows(op.input);
  const Rows output = run.rows(op.output);
  const auto parts = [&](int row) { return Rows{input[row], output.width}; };
  std::vector<float> values(output.values.size());
  const Rows products{values, output.width};
  for (int row = 0; row < input.count(); ++row) {
    std::ranges::transform(parts(row)[0], parts(row)[2], products[row].begin(), std::multiplies());
  }
  for (int row = 0; row < input.count(); ++row) {
    const std::vector<double> sums = op.centered ? convolve_centered(op.conv, products, row)
                                                 : convolve(op.conv, products[row], run.state);
    std::ranges::transform(parts(row)[1], sums, output[row].begin(), std::multiplies());
  }
}

void advance(const SiluConvOp& op, const Run& run) {
  const Rows input = run.rows(op.input.activation);
  const Rows output = run.rows(op.output);
  for (int row = 0; row < input.count(); ++row) {
    const std::vector<double> sums =
        convolve(op.conv, input[row].subspan(op.input.first, output.width), run.state, op.dilation);
    for (int i = 0; i < output.width; ++i) {
      const double bias = op.bias.empty() ? 0 : op.bias[i];
      const double earlier = op.accumulates ? output[row][i] : 0;
      output[row][i] = static_cast<float>(silu(sums[i] + bias) + earlier);
    }
  }
}

void advance(const ScanOp& op, const Run& run) {
  const Rows memories{run.state, op.head_width * op.state_width};
  const int count = run.rows(op.output).count();
  parallel_for(op.heads, run.threads, [&](int head) {
    for (int row = 0; row < count; ++row) {
      scan_step(op, head, run.rows, row, {memories[head], op.state_width});
    }
  });
}

void advance(const DeltaNetOp& op, const Run& run) {
  const Rows input = run.rows(op.input);
  const Rows output = run.rows(op.output);
  const std::size_t channels = op.conv.channels();
  const std::span<float> history = run.state.first((op.conv.taps - 1) * channels);
  const Rows memories{run.state.subspan(history.size()), op.key_width * op.value_width};
  Matrix mixed(input.count());
  for (int row = 0; row < input.count(); ++row) {
    mixed[row] = convolve(op.conv, input[row].first(channels), history);
    std::ranges::transform(mixed[row], mixed[row].begin(), silu);
  }
  parallel_for(op.value_heads, run.threads, [&](int head) {
    for (int row = 0; row < input.count(); ++row) {
      delta_step(op, head, input[row], mixed[row], {memories[head], op.value_width}, output[row]);
    }
  });
}

void advance(const CarryOp& op, const Run& run) {
  const Rows output = run.rows(op.output);
  std::ranges::fill(output.values, 0);
  std::ranges::copy(run.state, output[0].begin());
  for (int row = 0; op.input && row < output.count(); ++row) {
    std::ranges::copy(run.rows(*op.input)[row],
                      (row + 1 < output.count() ? output[row + 1] : run.state).begin());
  }
}

void advance(const NgramOp& op, const Run& run) {
  const Rows output = run.rows(op.output);
  KAMERTON_ASSERT(std::ssize(run.tokens) == output.count());
  for (int row = 0; row < output.count(); ++row) {
    const Rows lookups{output[row], static_cast<int>(op.table.columns())};
    for (int head = 0; head < lookups.count(); ++head) {
      const auto [n, first_row, rows] = op.heads[head];
      const std::uint64_t index = ngram_hash(op, n, run.tokens[row], run.state) % rows;
      op.table.decode_row(first_row + static_cast<std::int64_t>(index), lookups[head]);
    }
    std::ranges::copy(run.state.subspan(1), run.state.begin());
    run.state.back() = static_cast<float>(run.tokens[row] + 1);
  }
}

}  // namespace kamerton::reference
