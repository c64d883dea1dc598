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
Work experts_work(const Tensor& tensor, int used, std::int64_t steps, std::int64_t rows) {
  const double row_share = used / static_cast<double>(tensor.shape[2]);
  const double step_rows =
      static_cast<double>(rows) / static_cast<double>(std::max<std::int64_t>(steps, 1));
  return product(tensor, steps, rows, 1 - std::pow(1 - row_share, step_rows), row_share);
}

Work tensor_work(const Program& program, const OpTraits& traits, const Tensor& tensor,
                 std::int64_t steps, std::int64_t rows) {
  switch (traits.tensor_use) {
    case TensorUse::product:
    case TensorUse::heads:
    case TensorUse::routing:
      return product(tensor, steps, rows);
    case TensorUse::experts:
      return experts_work(tensor, program.used_experts(traits.route), steps, rows);
    case TensorUse::none:
    case TensorUse::lookup:
    case TensorUse::unloaded:
      break;
  }
  return {};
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
  const CacheLayout layout(program, cache);
  Work work;
  for (int index = ops.begin; index < ops.end; ++index) {
    const OpTraits traits = traits_of(program.ops[index]);
    const bool on_outputs = program.runs_on_outputs(index);
    const std::int64_t steps = on_outputs ? tally.steps_with_outputs : tally.steps;
    const std::int64_t rows = on_outputs ? tally.outputs : tally.rows;
    for (const Tensor* tensor : traits.tensors) {
      work += tensor_work(program, traits, *tensor, steps, rows);
    }
    if (traits.kv) {
      const auto page_bytes = static_cast<double>(layout.parts()[layout.part_of(index)].bytes);
      const auto in_window = [&, window = traits.kv->window](std::int64_t positions) {
        return window > 0 ? std::min(positions, rows * window) : positions;
      };
      work += product(page_bytes / page_tokens, in_window(tally.positions_read),
                      static_cast<double>(traits.work_per_score), in_window(tally.scores));
    }
  }
  return work;
}

}  // namespace kamerton
