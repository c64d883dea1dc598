#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "program/ops/common.h"

/// Ops with no matrix and no state.
namespace kamerton {

/// Widens each row with the last `before` values of the row above it and the first `after` of the
/// row below, so that a Linear can convolve over time. A segment is a whole sequence, with zeros
/// beyond its ends.
struct UnfoldOp {
  static constexpr std::string_view name = "Unfold";

  ActivationId input = 0;
  int before = 0;
  int after = 0;
  ActivationId output = 0;  ///< [before + input width + after]
};

/// A norm that no Linear can absorb. Unless it accumulates, the input may be the output.
struct NormOp {
  static constexpr std::string_view name = "Norm";

  ActivationId input = 0;
  RmsNorm norm;              ///< Its weights span the row.
  bool centered = false;     ///< The row's mean is subtracted first, which makes it a layer norm.
  std::vector<float> bias;   ///< Empty, or as long as the row and added last.
  bool accumulates = false;  ///< The result is added to the output,
  float kept = 1;            ///< once that has been multiplied by this.
  ActivationId output = 0;
  int stretches = 1;  ///< A row is this many equal parts, each with its own mean and mean square.

  /// Of a stretch.
  [[nodiscard]] int length() const { return static_cast<int>(norm.weight.size()) / stretches; }
};

/// output = after * H(before * the optionally normalised input), where H is the orthonormal
/// Walsh-Hadamard transform, in Sylvester's order, of each `block` elements.
struct HadamardOp {
  static constexpr std::string_view name = "Hadamard";

  ActivationId input = 0;
  std::optional<RmsNorm> norm;
  /// Empty, or for each element the column of the normalised input that it is taken from.
  std::vector<int> sources;
  std::vector<float> before;  ///< Empty, or a factor for each element.
  int block = 0;              ///< A power of two that divides the width.
  std::vector<float> after;   ///< Empty, or a factor for each element.
  ActivationId output = 0;    ///< Not the input.
};

/// Reads a residual of several *streams*, which lie side by side:
/// output = the sum over streams i of sigmoid(gates[i]) * input[i], element by element.
struct MixOp {
  static constexpr std::string_view name = "Mix";

  ActivationId input = 0;  ///< [streams][width]
  ActivationId gates = 0;  ///< [streams][width]
  int streams = 0;
  ActivationId output = 0;  ///< [width]
};

/// Each stream's share is 1.
struct EqualShares {};

/// Stream i's share is 2 * sigmoid(weights[i] . source).
struct LearnedShares {
  ActivationId source = 0;     ///< [streams * width]
  std::vector<float> weights;  ///< [streams][streams * width]
};

/// With m = keys[i] . queries[i] / sqrt(width), stream i's share is
/// sigmoid(sign(m) * sqrt(max(|m|, least))).
struct MatchedShares {
  static constexpr float least = 1e-6F;

  ActivationId keys = 0;     ///< [streams][width]
  ActivationId queries = 0;  ///< [streams][width]
};

/// Writes to a residual of several streams: output[i] = stream i's share * input.
struct SpreadOp {
  static constexpr std::string_view name = "Spread";

  ActivationId input = 0;  ///< [width]
  int streams = 0;
  std::variant<EqualShares, LearnedShares, MatchedShares> shares;
  bool accumulates = false;  ///< The result is added to the output.
  ActivationId output = 0;   ///< [streams][width], and none of the op's inputs.
};

/// DFlash2's causal convolution over a block (see BlockMask), with zeros before its first row. Each
/// row corrects the weights, by one number for each tap and group of channels:
///
///     correction = corrections[row][first_correction + k * groups + c / group_width]
///     output[row][c] = sum over taps k of (weights[k][c] + correction) * input[row - k][c]
struct BlockConvOp {
  static constexpr std::string_view name = "BlockConv";

  ActivationId input = 0;
  int taps = 0;
  std::vector<float> weights;  ///< [tap][channel]
  ActivationId corrections = 0;
  int first_correction = 0;
  int group_width = 0;       ///< It divides the number of channels.
  bool accumulates = false;  ///< The result is added to the output.
  ActivationId output = 0;
};

}  // namespace kamerton
