#include "engine/work.h"

namespace kamerton {
namespace {

Work product(double factor_bytes, std::int64_t reads, double factor_elements, std::int64_t uses) {
  return {.bytes = factor_bytes * static_cast<double>(reads),
          .operations = 2 * factor_elements * static_cast<double>(uses)};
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
    if (const auto* linear = std::get_if<LinearOp>(&op)) {
      const bool on_outputs = program.runs_on_outputs(index);
      for (const Projection& projection : linear->projections) {
        work += product(static_cast<double>(projection.weights.bytes.size()),
                        on_outputs ? tally.steps_with_outputs : tally.steps,
                        static_cast<double>(projection.weights.elements()),
                        on_outputs ? tally.outputs : tally.rows);
      }
    } else if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      const auto page_bytes = static_cast<double>(portable_page_bytes({&op, 1}, cache));
      work += product(page_bytes / page_tokens, tally.positions_read,
                      2.0 * attention->heads * attention->head_width, tally.scores);
    }
  }
  return work;
}

}  // namespace kamerton
