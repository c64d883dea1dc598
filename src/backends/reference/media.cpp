#include "backends/reference/media.h"

#include <algorithm>

#include "base/error.h"

namespace kamerton::reference {

void splice(const SpliceOp& op, const Batch& batch, Rows source, Rows output) {
  int next = 0;
  for (const auto& [first_row, rows] : batch.media) {
    for (int row = first_row; row < first_row + rows; ++row, ++next) {
      for (int column = 0; column < output.width; ++column) {
        float& value = output[row][column];
        value = source[next][op.source.first + column] + (op.accumulates ? value : 0);
      }
    }
  }
}

void gather(const GatherOp& op, Rows taps, Rows output) {
  const int count = taps.width / 2;
  const auto last = static_cast<float>(op.table.rows() - 1);
  for (int row = 0; row < output.count(); ++row) {
    std::vector<double> sums(output[row].begin(), output[row].end());
    for (int tap = 0; tap < count; ++tap) {
      const auto index = static_cast<int>(std::clamp(taps[row][tap], 0.0F, last));
      const std::vector<double> entry = decoded(op.table, index);
      for (int column = 0; column < output.width; ++column) {
        sums[column] += taps[row][count + tap] * entry[column];
      }
    }
    std::ranges::copy(sums, output[row].begin());
  }
}

void fold(const FoldOp& op, Rows input, Rows output) {
  KAMERTON_ASSERT(input.count() == output.count() * op.rows);
  if (!op.averages) {
    std::ranges::copy(input.values, output.values.begin());
    return;
  }
  for (int row = 0; row < output.count(); ++row) {
    for (int column = 0; column < output.width; ++column) {
      double sum = 0;
      for (int member = 0; member < op.rows; ++member) {
        sum += input[row * op.rows + member][column];
      }
      output[row][column] = static_cast<float>(sum / op.rows);
    }
  }
}

void pointwise(const PointwiseOp& op, Rows input, Rows output) {
  for (int row = 0; row < input.count(); ++row) {
    const auto mapped = [&](int column) {
      double value = input[row][op.input.first + column];
      value *= op.scales.empty() ? 1 : op.scales[column];
      value += op.bias.empty() ? 0 : op.bias[column];
      return op.low.empty()
                 ? value
                 : std::min<double>(std::max<double>(value, op.low[column]), op.high[column]);
    };
    for (int column = 0; column < op.output_width(); ++column) {
      output[row][op.output.first + column] = static_cast<float>(
          op.gate ? activate(*op.gate, mapped(column)) * mapped(op.output_width() + column)
                  : mapped(column));
    }
  }
}

}  // namespace kamerton::reference
