#include "engine/work.h"

#include <algorithm>
#include <cmath>

namespace kamerton {
namespace {

Work product(double factor_bytes, std::int64_t reads, double factor_elements, std::int64_t uses) {
  return {.bytes = factor_bytes * static_cast<double>(reads),
          .operations = 2 * factor_elements * static_cast<double>(uses)};
}

/// `steps` multiply `rows` rows in all by the share of a tensor that each needs.
Work product(const Tensor& tensor, std::int64_t steps, std::int64_t rows, double step_share = 1,
             double row_share = 1) {
  return product(step_share * static_cast<double>(tensor.size_bytes()), steps,
                 row_share * static_cast<double>(tensor.elements()), rows);
}

/// A step reads only the experts that its rows choose, which are counted as if chosen at random.
Work experts_work(const ExpertsOp& op, int used, std::int64_t steps, std::int64_t rows) {
  const double row_share = used / static_cast<double>(op.gate.shape[2]);
  const double step_rows =
      static_cast<double>(rows) / static_cast<double>(std::max<std::int64_t>(steps, 1));
  const double step_share = 1 - std::pow(1 - row_share, step_rows);
  Work work;
  for (const Tensor* tensor : {&op.gate, &op.up, &op.down}) {
    work += product(*tensor, steps, rows, step_share, row_share);
  }
  return work;
}

}  // namespace

void Tally::add(const Batch& batch) {
  ++steps;
  steps_with_outputs += batch.outputs.empty() ? 0 : 1;
  rows += batch.rows();
  outputs += std::ssize(batch.outputs);
  for (const Segment& segment : batch.segments) {
    const std::int64_t count = segment.rows;
    positions_read += segment.position + count;
    scores += count * segment.position + count * (count + 1) / 2;
  }
}

Work& Work::operator+=(const Work& other) {
  bytes += other.bytes;
  operations += other.operations;
  return *this;
}

Work work_of(const Program& program, OpRange ops, CacheFormats cache, const Tally& tally) {
  Work work;
  for (int index = ops.begin; index < ops.end; ++index) {
    const Op& op = program.ops[index];
    const bool on_outputs = program.runs_on_outputs(index);
    const std::int64_t steps = on_outputs ? tally.steps_with_outputs : tally.steps;
    const std::int64_t rows = on_outputs ? tally.outputs : tally.rows;
    if (std::holds_alternative<LinearOp>(op) || std::holds_alternative<RouteOp>(op)) {
      for (const Tensor* tensor : tensors_of(op)) {
        work += product(*tensor, steps, rows);
      }
    } else if (const auto* experts = std::get_if<ExpertsOp>(&op)) {
      work += experts_work(*experts, program.activations[experts->route].width / 2, steps, rows);
    } else if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      const auto page_bytes = static_cast<double>(portable_page_bytes({&op, 1}, cache));
      const auto in_window = [&](std::int64_t positions) {
        return attention->window > 0 ? std::min(positions, rows * attention->window) : positions;
      };
      work += product(page_bytes / page_tokens, in_window(tally.positions_read),
                      2.0 * attention->heads * attention->head_width, in_window(tally.scores));
    }
  }
  return work;
}

}  // namespace kamerton
