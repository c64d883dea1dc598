#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "formats/tensor.h"
#include "program/ops/common.h"

/// The ops that turn an image or a recording into rows, and put those among a text's.
namespace kamerton {

/// Gives each row of Batch::media the next row of `source`, which the caller has written. Other
/// rows of the output stay as they are.
struct SpliceOp {
  static constexpr std::string_view name = "Splice";

  Columns source;
  bool accumulates = false;  ///< The row is added to the output's, and does not replace it.
  ActivationId output = 0;
};

/// output += the sum over taps k of weight[k] * table[index[k]]. It can interpolate between learnt
/// positions. An index is a whole number, and is clamped to the table.
struct GatherOp {
  static constexpr std::string_view name = "Gather";

  ActivationId taps = 0;  ///< Each tap's index, and then each tap's weight.
  Tensor table;           ///< F32, [entries, width]
  ActivationId output = 0;
};

/// Makes one row of each `rows` in turn, so the batch must have one output for each. The results
/// are those outputs' rows already, and KeepOutputs leaves them alone.
struct FoldOp {
  static constexpr std::string_view name = "Fold";

  ActivationId input = 0;
  int rows = 0;
  bool averages = false;    ///< It takes their mean. Otherwise it sets them side by side.
  ActivationId output = 0;  ///< Activation::outputs_only is set.
};

/// For each of `width` columns, y = clamp(input * scales + bias, low, high). The output is y; with
/// a gate, it is gate(the first half of y) * the second half. With no options it copies.
struct PointwiseOp {
  static constexpr std::string_view name = "Pointwise";

  Columns input;
  int width = 0;
  std::vector<float> scales;  ///< Empty, or [width].
  std::vector<float> bias;    ///< Likewise.
  std::vector<float> low;     ///< Likewise.
  std::vector<float> high;    ///< As long as `low`.
  std::optional<Nonlinearity> gate;
  /// Without a gate, it may be the input itself. Ops that fill an activation in parts start with
  /// its first column.
  Columns output;

  [[nodiscard]] int output_width() const { return gate ? width / 2 : width; }
};

}  // namespace kamerton
