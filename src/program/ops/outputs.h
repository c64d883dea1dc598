#pragma once

#include <string_view>
#include <vector>

#include "program/ops/common.h"

/// The ops that end an entry point.
namespace kamerton {

/// Drops the rows that need no output: row i of each listed activation becomes its row
/// Batch::outputs[i].row, and the ops up to the next Select run on those rows alone. None of
/// them may have state.
struct KeepOutputsOp {
  static constexpr std::string_view name = "KeepOutputs";

  std::vector<ActivationId> activations;
};

/// Applies each output's Selection to its logits, in place, and yields its Prediction. It ends an
/// entry point, and follows KeepOutputs.
struct SelectOp {
  static constexpr std::string_view name = "Select";

  ActivationId logits = 0;
  /// Unless it is 0, each logit x first becomes soft_cap * tanh(x / soft_cap).
  float soft_cap = 0;
};

}  // namespace kamerton
