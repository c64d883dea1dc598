#include "engine/pipeline.h"

#include <algorithm>

namespace kamerton {

Pipeline::Pipeline(const Program& program, const Placement& placement) : program_(program) {
  std::size_t widest = 0;
  for (const StagePlan& plan : placement.stages) {
    parts_.push_back({.stage = plan.device->compile(program, plan.ops, placement.options),
                      .ops = plan.ops,
                      .inputs = program.live_at(plan.ops.begin),
                      .on_outputs = program.runs_on_outputs(plan.ops.begin)});
    for (const ActivationId input : parts_.back().inputs) {
      widest = std::max<std::size_t>(widest, program.activations[input].width);
    }
  }
  transfer_.resize(widest * placement.options.limits.rows);
}

std::span<const Prediction> Pipeline::run(const Batch& batch, std::span<double> op_seconds) {
  std::span<const Prediction> predictions;
  for (std::size_t index = 0; index < parts_.size(); ++index) {
    const Part& part = parts_[index];
    const std::size_t rows = part.on_outputs ? batch.outputs.size() : batch.rows();
    if (rows == 0) {
      break;
    }
    for (const ActivationId input : part.inputs) {
      const auto values = std::span(transfer_).first(rows * program_.activations[input].width);
      parts_[index - 1].stage->read(input, values);
      part.stage->write(input, values);
    }
    predictions =
        op_seconds.empty()
            ? part.stage->run(batch)
            : part.stage->profile(
                  batch, op_seconds.subspan(part.ops.begin, part.ops.end - part.ops.begin));
  }
  return predictions;
}

void Pipeline::copy_page(PageCopy copy) {
  for (const Part& part : parts_) {
    part.stage->copy_page(copy.from, copy.to);
  }
}

}  // namespace kamerton
