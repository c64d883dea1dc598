#include "engine/pipeline.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/log.h"

namespace kamerton {

Pipeline::Pipeline(const Program& program, const Placement& placement) : program_(program) {
  for (const StagePlan& plan : placement.stages) {
    const StageOptions options = placement.options_for(plan);
    stages_.push_back(plan.device->compile(program, plan.ops, options));
    const CacheLayout layout = stage_layout(program, plan.ops, options);
    for (const CacheGroup group : cache_groups) {
      if (layout.part_bytes(group) > 0) {
        holders_[group].push_back(stages_.back().get());
      }
    }
  }
  const StageLimits& limits = placement.options.limits;
  std::size_t largest = 0;
  for (const StageRoute& plan : placement.routes) {
    for (const Section& section : routes_.emplace_back(build_route(plan)).sections) {
      const std::size_t rows = section.on_outputs ? limits.outputs : limits.rows;
      for (const Handover& handover : section.handovers) {
        largest = std::max(largest, rows * program.activations[handover.activation].width);
      }
    }
  }
  transfer_.resize(largest);
  queue_depth_ = placement.working_stages().size() == 1 ? stages_.back()->queue_depth() : 0;
  queue_.reserve(2);
}

Pipeline::Route Pipeline::build_route(const StageRoute& plan) const {
  Route route{.min_rows = plan.min_rows,
              .last_writers = std::vector<Stage*>(program_.activations.size())};
  std::vector<std::set<const Stage*>> holders(program_.activations.size());
  const auto is_media = [&](ActivationId id) {
    return std::ranges::count(program_.entry_points, std::optional(id), &EntryPoint::media) > 0;
  };
  for (const StageRange& range : plan.ranges) {
    Section section{.stage = stages_[range.stage].get(),
                    .ops = range.ops,
                    .on_outputs = program_.runs_on_outputs(range.ops.begin)};
    for (const Op& op : program_.slice(range.ops)) {
      const OpTraits traits = traits_of(op);
      for (const ActivationId id : traits.reads) {
        if (route.last_writers[id] != nullptr && holders[id].insert(section.stage).second) {
          section.handovers.push_back({id, route.last_writers[id]});
        } else if (is_media(id) && holders[id].insert(section.stage).second) {
          section.media = id;
        }
      }
      for (const ActivationId id : traits.writes) {
        holders[id] = {section.stage};
        route.last_writers[id] = section.stage;
      }
    }
    route.sections.push_back(std::move(section));
  }
  return route;
}

void Pipeline::submit(const Batch& batch, OpRange part, std::span<double> op_seconds,
                      std::span<const float> media_rows) {
  if (op_seconds.empty() && started_ == std::ssize(queue_) && started_ < queue_depth_) {
    run({batch, part, {}, media_rows}, /*waits=*/false);
    ++started_;
  }
  queue_.push_back({batch, part, op_seconds, media_rows});
}

std::span<const Prediction> Pipeline::wait() {
  KAMERTON_ASSERT(!queue_.empty());
  const QueuedBatch oldest = queue_.front();
  queue_.erase(queue_.begin());
  if (started_ == 0) {
    return run(oldest, /*waits=*/true);
  }
  --started_;
  return stages_.back()->wait();
}

void Pipeline::abandon() noexcept {
  queue_.clear();
  for (; started_ > 0; --started_) {
    try {
      stages_.back()->wait();
    } catch (const std::exception& error) {
      log::debug("a later batch failed too: {}", error.what());
    }
  }
}

void Pipeline::hand_over(const Section& section, std::size_t rows) {
  for (const auto& [activation, from] : section.handovers) {
    const auto values = std::span(transfer_).first(rows * program_.activations[activation].width);
    from->read(activation, values);
    section.stage->write(activation, values);
  }
}

std::span<const Prediction> Pipeline::run(const QueuedBatch& queued, bool waits) {
  const auto& [batch, part, op_seconds, media_rows] = queued;
  last_route_ = batch.phase == Phase::decode ? 0 : routes_.size() - 1;
  while (routes_[last_route_].min_rows > batch.rows()) {
    --last_route_;
  }
  std::span<const Prediction> predictions;
  for (const Section& section : routes_[last_route_].sections) {
    const std::size_t rows = section.on_outputs ? batch.outputs.size() : batch.rows();
    if (rows == 0) {
      break;
    }
    const OpRange ops{std::max(section.ops.begin, part.begin), std::min(section.ops.end, part.end)};
    if (ops.begin >= ops.end) {
      continue;
    }
    // A section that starts before the part is handed only what its earlier ops read.
    if (ops.begin == section.ops.begin) {
      hand_over(section, rows);
    }
    if (section.media && !media_rows.empty()) {
      section.stage->write(*section.media, media_rows);
    }
    if (!waits && section.stage == stages_.back().get()) {
      section.stage->submit(batch, ops);
    } else if (op_seconds.empty()) {
      predictions = section.stage->run(batch, ops);
    } else {
      predictions =
          section.stage->profile(batch, ops, op_seconds.subspan(ops.begin, ops.end - ops.begin));
    }
  }
  return predictions;
}

void Pipeline::write(ActivationId activation, std::span<const float> rows) {
  routes_.front().sections.front().stage->write(activation, rows);
}

void Pipeline::read(ActivationId activation, std::span<float> rows) {
  Stage* stage = routes_[last_route_].last_writers.at(activation);
  KAMERTON_ASSERT(stage != nullptr);
  stage->read(activation, rows);
}

void Pipeline::accept(const Segment& kept) {
  for (Stage* stage : holders_.recurrent) {
    stage->accept(kept);
  }
}

void Pipeline::copy_slots(CacheGroup group, std::span<const SlotCopy> copies) {
  for (Stage* stage : copies.empty() ? std::span<Stage*>() : holders_[group]) {
    stage->copy_slots(group, copies);
  }
}

void Pipeline::export_slot(CacheSlot slot, std::span<std::byte> bytes) {
  const std::scoped_lock lock(transferring_);
  for (Stage* stage : holders_[slot.group]) {
    stage->export_slot(slot, bytes);
  }
}

void Pipeline::import_slot(CacheSlot slot, std::span<const std::byte> bytes) {
  const std::scoped_lock lock(transferring_);
  for (Stage* stage : holders_[slot.group]) {
    stage->import_slot(slot, bytes);
  }
}

}  // namespace kamerton
