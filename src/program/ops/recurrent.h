#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "program/ops/common.h"

/// The mixers that keep a state of fixed size.
namespace kamerton {

/// A causal convolution of each channel by itself. Its state is the last `taps - 1` inputs, as
/// [age, oldest first][channel] floats.
struct ChannelConv {
  static constexpr int max_taps = 8;

  int taps = 0;                ///< At least 2.
  std::vector<float> weights;  ///< [channel][tap]. The last tap multiplies the current token.

  [[nodiscard]] int channels() const { return static_cast<int>(std::ssize(weights) / taps); }
};

/// LFM2's mixer. The input is b, c and x side by side, and output = c * conv(b * x).
struct ShortConvOp {
  static constexpr std::string_view name = "ShortConv";

  ActivationId input = 0;
  ChannelConv conv;
  ActivationId output = 0;
  /// The middle tap, of an odd number, multiplies the current token. A segment is then a whole
  /// sequence with zeros beyond its ends, and the state plays no part.
  bool centered = false;
};

/// output = silu(conv(the input's columns) + bias). Its taps lie `dilation` tokens apart, so its
/// state is the last `history()` inputs, laid out as ChannelConv's.
struct SiluConvOp {
  static constexpr std::string_view name = "SiluConv";
  static constexpr int max_history = 16;

  Columns input;
  ChannelConv conv;
  int dilation = 1;
  std::vector<float> bias;   ///< Empty, or one for each channel.
  bool accumulates = false;  ///< The result is added to the output.
  ActivationId output = 0;

  [[nodiscard]] int history() const { return (conv.taps - 1) * dilation; }
};

/// Mamba's selective scan. Head h belongs to group h / (heads / groups), and has a matrix S
/// [head_width][state_width]. For each token, with its head's values x and its group's b and c:
///
///     step = softplus(steps[h] + time_bias[h])
///     S[p][n] = S[p][n] * exp(step * decay_rate) + step * x[p] * b[n]
///     output[p] = (S[p] . c + skip[h] * x[p]) * silu(gates[p])
///
/// Mamba 2 has a decay rate for each head. Mamba 1 has heads one wide, and a rate for each n of
/// each. Its state is each S, as floats.
struct ScanOp {
  static constexpr std::string_view name = "Scan";

  Columns values;      ///< [heads][head_width]
  Columns gates;       ///< [heads][head_width]
  Columns steps;       ///< [heads]
  Columns selections;  ///< b [groups][state_width], then c likewise.
  int heads = 0;
  int head_width = 0;
  int groups = 0;
  int state_width = 0;
  std::vector<float> decay_rate;  ///< Negative. [heads], or [heads][state_width].
  std::vector<float> time_bias;   ///< [heads]
  std::vector<float> skip;        ///< [heads]
  ActivationId output = 0;        ///< [heads * head_width], and none of the inputs.

  [[nodiscard]] bool decays_by_head() const { return std::ssize(decay_rate) == heads; }
};

/// The gated delta rule. The input, which the op may overwrite, holds side by side: queries and
/// keys [key_heads][key_width], values and gates [value_heads][value_width], then alpha and beta
/// [value_heads]. Queries, keys and values pass through silu(conv()). Each query and key head is
/// divided by sqrt(its sum of squares + l2_epsilon), and queries by sqrt(key_width) too. Value head
/// h uses key head `key_head_of(h)`, and has a matrix S [key_width][value_width]. For each token:
///
///     S *= exp(decay_rate[h] * softplus(alpha[h] + time_bias[h]))
///     S += k * (sigmoid(beta[h]) * (v - S'k))'
///     output = output_norm(S'q) * silu(gate), or sigmoid(gate)
///
/// Its state is the convolution's, then each S, as floats.
struct DeltaNetOp {
  static constexpr std::string_view name = "DeltaNet";

  ActivationId input = 0;
  int key_heads = 0;
  int key_width = 0;
  int value_heads = 0;
  int value_width = 0;
  ChannelConv conv;
  float l2_epsilon = 0;
  std::vector<float> decay_rate;  ///< Negative.
  std::vector<float> time_bias;
  RmsNorm output_norm;      ///< [value_width]
  ActivationId output = 0;  ///< [value_heads * value_width]
  /// The value heads that share a key head are neighbours. Otherwise the key heads take turns.
  bool adjacent_values = false;
  bool sigmoid_gates = false;

  [[nodiscard]] int key_head_of(int value_head) const {
    return adjacent_values ? value_head / (value_heads / key_heads) : value_head % key_heads;
  }
};

/// Each row of the output is the input's row at the position before, or zeros at position 0. Its
/// state is the latest row of the input, and all of a program's Carry ops have the same one.
struct CarryOp {
  static constexpr std::string_view name = "Carry";

  /// Without one, it takes rows of zeros and leaves the state alone, so it only recalls that.
  std::optional<ActivationId> input;
  int width = 0;
  ActivationId output = 0;
};

}  // namespace kamerton
