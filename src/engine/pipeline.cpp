#include "engine/pipeline.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace kamerton {

Pipeline::Pipeline(const Program& program, const Placement& placement) : program_(program) {
  for (const StagePlan& plan : placement.stages) {
    const StageOptions options = placement.options_for(plan);
    parts_.push_back({.stage = plan.device->compile(program, plan.ops, options),
                      .page_bytes = portable_page_bytes(program, plan.ops, options),
                      .state_bytes = portable_state_bytes(program, plan.ops, options)});
  }
  const StageLimits& limits = placement.options.limits;
  std::size_t largest = 0;
  for (const StageRoute& route : placement.routes) {
    for (const Hop& hop : courses_.emplace_back(chart(route)).hops) {
      const std::size_t rows = hop.on_outputs ? limits.outputs : limits.rows;
      for (const Handover& handover : hop.handovers) {
        largest = std::max(largest, rows * program.activations[handover.activation].width);
      }
    }
  }
  transfer_.resize(largest);
}

Pipeline::Course Pipeline::chart(const StageRoute& route) const {
  Course course{.min_rows = route.min_rows,
                .last_writers = std::vector<Stage*>(program_.activations.size())};
  std::vector<std::set<const Stage*>> holders(program_.activations.size());
  for (const Leg& leg : route.legs) {
    Hop hop{.stage = parts_[leg.stage].stage.get(),
            .ops = leg.ops,
            .on_outputs = program_.runs_on_outputs(leg.ops.begin)};
    for (const Op& op : program_.slice(leg.ops)) {
      const Access access = access_of(op);
      for (const ActivationId id : access.reads) {
        if (course.last_writers[id] != nullptr && holders[id].insert(hop.stage).second) {
          hop.handovers.push_back({id, course.last_writers[id]});
        }
      }
      for (const ActivationId id : access.writes) {
        holders[id] = {hop.stage};
        course.last_writers[id] = hop.stage;
      }
    }
    course.hops.push_back(std::move(hop));
  }
  return course;
}

std::span<const Prediction> Pipeline::run(const Batch& batch, std::span<double> op_seconds) {
  return run(batch, program_.all(), op_seconds);
}

std::span<const Prediction> Pipeline::run(const Batch& batch, OpRange part,
                                          std::span<double> op_seconds) {
  last_course_ = courses_.size() - 1;
  while (courses_[last_course_].min_rows > batch.rows()) {
    --last_course_;
  }
  std::span<const Prediction> predictions;
  for (const Hop& hop : courses_[last_course_].hops) {
    const std::size_t rows = hop.on_outputs ? batch.outputs.size() : batch.rows();
    if (rows == 0) {
      break;
    }
    const OpRange ops{std::max(hop.ops.begin, part.begin), std::min(hop.ops.end, part.end)};
    if (ops.begin >= ops.end) {
      continue;
    }
    // A hop that starts before the part is handed only what its earlier ops read.
    for (const auto& [activation, from] :
         std::span(hop.handovers).first(ops.begin == hop.ops.begin ? hop.handovers.size() : 0)) {
      const auto values = std::span(transfer_).first(rows * program_.activations[activation].width);
      from->read(activation, values);
      hop.stage->write(activation, values);
    }
    predictions =
        op_seconds.empty()
            ? hop.stage->run(batch, ops)
            : hop.stage->profile(batch, ops, op_seconds.subspan(ops.begin, ops.end - ops.begin));
  }
  return predictions;
}

void Pipeline::write(ActivationId activation, std::span<const float> rows) {
  courses_.front().hops.front().stage->write(activation, rows);
}

void Pipeline::read(ActivationId activation, std::span<float> rows) {
  Stage* stage = courses_[last_course_].last_writers.at(activation);
  KAMERTON_ASSERT(stage != nullptr);
  stage->read(activation, rows);
}

template <typename Byte, typename Function>
void Pipeline::deal(std::span<Byte> bytes, std::size_t Part::*share, const Function& function) {
  const std::scoped_lock lock(dealing_);
  for (const Part& part : parts_) {
    KAMERTON_ASSERT(part.*share <= bytes.size());
    if (part.*share > 0) {
      function(*part.stage, bytes.first(part.*share));
      bytes = bytes.subspan(part.*share);
    }
  }
  KAMERTON_ASSERT(bytes.empty());
}

void Pipeline::copy_page(PageCopy copy) {
  for (const Part& part : parts_) {
    part.stage->copy_page(copy.from, copy.to);
  }
}

void Pipeline::export_page(PageId page, std::span<std::byte> bytes) {
  deal(bytes, &Part::page_bytes, [&](Stage& stage, auto share) { stage.export_page(page, share); });
}

void Pipeline::import_page(PageId page, std::span<const std::byte> bytes) {
  deal(bytes, &Part::page_bytes, [&](Stage& stage, auto share) { stage.import_page(page, share); });
}

void Pipeline::copy_state(StateId from, StateId to) {
  for (const Part& part : parts_) {
    if (part.state_bytes > 0) {
      part.stage->copy_state(from, to);
    }
  }
}

void Pipeline::export_state(StateId state, std::span<std::byte> bytes) {
  deal(bytes, &Part::state_bytes,
       [&](Stage& stage, auto share) { stage.export_state(state, share); });
}

void Pipeline::import_state(StateId state, std::span<const std::byte> bytes) {
  deal(bytes, &Part::state_bytes,
       [&](Stage& stage, auto share) { stage.import_state(state, share); });
}

}  // namespace kamerton
