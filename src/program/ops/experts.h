#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "formats/tensor.h"
#include "program/ops/common.h"

/// Choosing experts, and running them.
namespace kamerton {

enum class RouteScores { softmax, sigmoid };

/// Limits a choice to the best `used` of `count` groups of neighbouring experts, the lower first on
/// a tie. A group's score is the sum of its `summed` best scores for choosing.
struct RouteGroups {
  int count = 1;
  int used = 1;
  int summed = 2;  ///< 1 or 2.
};

/// Chooses `used` experts for each row. An output row holds their indices as floats, best first and
/// the lower first on a tie; then their weights; then the shared expert's weight.
struct RouteOp {
  static constexpr std::string_view name = "Route";

  ActivationId input = 0;
  std::optional<RmsNorm> norm;
  Tensor router;            ///< [experts, width] in F32, since rounding would change the choice.
  std::vector<float> bias;  ///< Empty, or added to the logits.
  RouteScores scores = RouteScores::softmax;
  std::vector<float> choice_bias;  ///< Empty, or added to the scores for choosing alone.
  RouteGroups groups;
  int used = 0;
  /// A weight is `scale` times its score, over the sum of the chosen scores plus this if it is set.
  std::optional<float> sum_epsilon;
  float scale = 1;
  std::vector<float> expert_scales;  ///< Empty, or a further factor on each expert's weight.
  /// The shared expert's weight is sigmoid(shared_gate . the normalised input), or 1 if this is
  /// empty.
  std::vector<float> shared_gate;
  ActivationId output = 0;  ///< [2 * used + 1]
};

/// A bounded form of silu(gate) * up. With g = min(gate, limit) and u = clamp(up, -limit, limit),
/// it is g * sigmoid(slope * g) * (u + 1).
struct ClampedSwiglu {
  float limit = 0;
  float slope = 0;
};

/// With x the optionally normalised row, adds weight * down(nonlinearity(gate(x)) * up(x)) to the
/// row for each of its chosen experts, and the shared expert's result times its weight. Without a
/// gate, an expert is down(nonlinearity(up(x))).
struct ExpertsOp {
  static constexpr std::string_view name = "Experts";

  ActivationId residual = 0;
  std::optional<RmsNorm> norm;
  ActivationId route = 0;              ///< A Route op's output.
  Tensor gate;                         ///< [experts, hidden, width], or with no shape for none.
  Tensor up;                           ///< [experts, hidden, width]
  Tensor down;                         ///< [experts, width, hidden]
  std::optional<ActivationId> shared;  ///< Computed by ordinary Linear ops.
  /// Each is empty, or has a value for each row of its tensor, expert by expert.
  std::vector<float> gate_bias;
  std::vector<float> up_bias;
  std::vector<float> down_bias;
  Nonlinearity nonlinearity = Nonlinearity::silu;
  std::optional<ClampedSwiglu> clamped;  ///< If set, it joins gate and up instead.
  /// If set, the weighted sum is stored here, and the residual stays as it is.
  std::optional<ActivationId> output;

  [[nodiscard]] bool gated() const { return !gate.shape.empty(); }
};

}  // namespace kamerton
