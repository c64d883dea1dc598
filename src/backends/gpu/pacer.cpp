#include "backends/gpu/pacer.h"

#include <algorithm>

namespace kamerton::gpu {
namespace {

/// Each takes a card some tens of milliseconds at most, beside which a submission costs nothing.
constexpr double submission_bytes = 4e9;
constexpr double submission_multiply_adds = 2.5e11;
constexpr double integrated_slowdown = 16;
constexpr double bus_slowdown = 8;

}  // namespace

Pacer::Pacer(const Program& program, OpRange ops, bool integrated) : first_op_(ops.begin) {
  const double slowdown = integrated ? integrated_slowdown : 1;
  const double per_multiply_add = slowdown / submission_multiply_adds;
  for (const Op& op : program.slice(ops)) {
    const OpTraits traits = traits_of(op);
    Cost& cost = costs_.emplace_back();
    cost.per_score = static_cast<double>(traits.work_per_score) * per_multiply_add;
    if (traits.tensor_use == TensorUse::lookup || traits.tensor_use == TensorUse::unloaded) {
      continue;
    }
    for (const Tensor* tensor : traits.tensors) {
      if (traits.tensor_use == TensorUse::experts) {
        cost.row_share = program.used_experts(traits.route) / static_cast<double>(tensor->shape[2]);
      }
      cost.reading += static_cast<double>(tensor->size_bytes()) * slowdown / submission_bytes;
      cost.per_row += static_cast<double>(tensor->elements()) * cost.row_share * per_multiply_add;
    }
  }
}

void Pacer::send_over_bus(int op) {
  costs_[op - first_op_].reading *= bus_slowdown;
}

void Pacer::start(const Batch& batch) {
  spent_ = 0;
  depth_ = 0;
  if (batch.phase == Phase::prompt) {
    for (const Segment& segment : batch.segments) {
      depth_ = std::max(depth_, segment.position + segment.rows);
    }
  }
}

bool Pacer::cuts_before(int op, int rows) {
  const Cost& cost = costs_[op - first_op_];
  const double work = std::max(cost.reading * std::min(cost.row_share * rows, 1.0),
                               (cost.per_row + cost.per_score * depth_) * rows);
  const bool cuts = spent_ > 0 && spent_ + work > 1;
  spent_ = cuts ? work : spent_ + work;
  return cuts;
}

}  // namespace kamerton::gpu
