#include "backends/reference/recurrent.h"

#include <algorithm>
#include <cmath>

#include "base/parallel_for.h"

namespace kamerton::reference {
namespace {

/// Convolves one token, and moves it into the history.
std::vector<double> convolve(const ChannelConv& conv, std::span<const float> input,
                             std::span<float> history) {
  const std::size_t channels = input.size();
  const std::size_t taps = conv.taps;
  std::vector<double> result(channels);
  for (std::size_t channel = 0; channel < channels; ++channel) {
    for (std::size_t tap = 0; tap < taps; ++tap) {
      const double value = tap + 1 < taps ? history[tap * channels + channel] : input[channel];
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

double softplus(double x) {
  return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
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
    output[head * value_width + j] = static_cast<float>(result[j] * silu(gate[j]));
  }
}

}  // namespace

void advance(const ShortConvOp& op, Rows input, Rows output, std::span<float> state,
             int /*threads*/) {
  const auto parts = [&](int row) { return Rows{input[row], output.width}; };
  std::vector<float> values(output.values.size());
  const Rows products{values, output.width};
  for (int row = 0; row < input.count(); ++row) {
    std::ranges::transform(parts(row)[0], parts(row)[2], products[row].begin(), std::multiplies());
  }
  for (int row = 0; row < input.count(); ++row) {
    const std::vector<double> sums = op.centered ? convolve_centered(op.conv, products, row)
                                                 : convolve(op.conv, products[row], state);
    std::ranges::transform(parts(row)[1], sums, output[row].begin(), std::multiplies());
  }
}

void advance(const DeltaNetOp& op, Rows input, Rows output, std::span<float> state, int threads) {
  const std::size_t channels = op.conv.channels();
  const std::span<float> history = state.first((op.conv.taps - 1) * channels);
  const Rows memories{state.subspan(history.size()), op.key_width * op.value_width};
  Matrix mixed(input.count());
  for (int row = 0; row < input.count(); ++row) {
    mixed[row] = convolve(op.conv, input[row].first(channels), history);
    std::ranges::transform(mixed[row], mixed[row].begin(), silu);
  }
  parallel_for(op.value_heads, threads, [&](int head) {
    for (int row = 0; row < input.count(); ++row) {
      delta_step(op, head, input[row], mixed[row], {memories[head], op.value_width}, output[row]);
    }
  });
}

void advance(const CarryOp& op, Rows input, Rows output, std::span<float> state, int /*threads*/) {
  std::ranges::fill(output.values, 0);
  std::ranges::copy(state, output[0].begin());
  for (int row = 0; op.input && row < input.count(); ++row) {
    std::ranges::copy(input[row], (row + 1 < input.count() ? output[row + 1] : state).begin());
  }
}

}  // namespace kamerton::reference
