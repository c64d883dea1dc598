#include "engine/scheduler.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton {

Scheduler::Scheduler(Sequences& sequences, const StageLimits& limits, bool whole)
    : sequences_(sequences), limits_(limits), whole_(whole) {
  queue_.reserve(limits.segments);
  wanted_snapshots_.reserve(limits.states);
  snapshots_.reserve(limits.states);
  tokens_.reserve(limits.rows);
  segments_.reserve(limits.segments);
  owners_.reserve(limits.segments);
  requests_.reserve(limits.outputs);
  outputs_.reserve(limits.outputs);
  copies_.reserve(limits.segments);
}

void Scheduler::enqueue(SequenceId id, int outputs, const Selection& selection) {
  const int uncached = sequences_.uncached(id);
  KAMERTON_ASSERT(outputs >= 0 && outputs <= uncached);
  KAMERTON_ASSERT(std::ssize(selection.adjustments) <= limits_.adjustments);
  KAMERTON_ASSERT(selection.candidates >= 1 && selection.candidates <= max_candidates);
  std::erase_if(queue_, [&](const Request& request) { return request.sequence == id; });
  if (uncached > 0) {
    const auto younger = std::ranges::find_if(queue_, [&](const Request& request) {
      return sequences_.birth(request.sequence) > sequences_.birth(id);
    });
    queue_.insert(younger, {.sequence = id,
                            .first_output = sequences_.cached(id) + uncached - outputs,
                            .selection = selection,
                            .generating = uncached == 1});
  }
}

void Scheduler::request_snapshot(SequenceId id, int length, StateId slot) {
  KAMERTON_ASSERT(length > sequences_.cached(id));
  KAMERTON_ASSERT(slot >= limits_.segments && slot < limits_.states);
  wanted_snapshots_.push_back({id, length, slot});
}

void Scheduler::cancel(SequenceId id) {
  const auto is_own = [&](const auto& request) { return request.sequence == id; };
  std::erase_if(queue_, is_own);
  std::erase_if(wanted_snapshots_, is_own);
}

Batch Scheduler::plan(int max_rows) {
  tokens_.clear();
  segments_.clear();
  owners_.clear();
  requests_.clear();
  outputs_.clear();
  copies_.clear();
  adjustments_ = 0;
  snapshots_.clear();
  const auto add_each = [&](const auto& accept) {
    for (const Request& request : queue_) {
      if (accept(request) && std::ssize(segments_) < limits_.segments) {
        add_segment(request, std::min(max_rows, limits_.rows));
      }
    }
  };
  const Request* shortest = shortest_prompt();
  const Request* favoured = shortest_first_ ? shortest : nullptr;
  shortest_first_ = shortest != nullptr && !shortest_first_ && !whole_;
  add_each([](const Request& request) { return request.generating; });
  add_each([&](const Request& request) { return &request == favoured; });
  add_each([&](const Request& request) { return !request.generating && &request != favoured; });
  return {.tokens = tokens_, .segments = segments_, .outputs = requests_, .snapshots = snapshots_};
}

const Scheduler::Request* Scheduler::shortest_prompt() const {
  const Request* shortest = nullptr;
  for (const Request& request : queue_) {
    if (!request.generating &&
        (shortest == nullptr ||
         sequences_.uncached(request.sequence) < sequences_.uncached(shortest->sequence))) {
      shortest = &request;
    }
  }
  return shortest;
}

std::span<const Output> Scheduler::commit(std::span<const Prediction> predictions) {
  KAMERTON_ASSERT(predictions.size() == outputs_.size());
  for (std::size_t index = 0; index < segments_.size(); ++index) {
    sequences_.advance(owners_[index], segments_[index].rows);
  }
  std::erase_if(queue_,
                [&](const Request& request) { return sequences_.uncached(request.sequence) == 0; });
  std::erase_if(wanted_snapshots_, [&](const SnapshotRequest& request) {
    return request.length <= sequences_.cached(request.sequence);
  });
  for (std::size_t index = 0; index < outputs_.size(); ++index) {
    outputs_[index].prediction = predictions[index];
  }
  return outputs_;
}

void Scheduler::add_segment(const Request& request, int max_rows) {
  const SequenceId id = request.sequence;
  const int first_row = static_cast<int>(tokens_.size());
  const int position = sequences_.cached(id);
  const int silent_rows = std::max(request.first_output - position, 0);
  const int wanted = std::min({sequences_.uncached(id), max_rows - first_row,
                               silent_rows + output_room(request.selection)});
  if (whole_ && (wanted < sequences_.uncached(id) ||
                 sequences_.missing_pages(id, wanted) > sequences_.pool().free())) {
    return;
  }
  const int rows = wanted > 0 ? sequences_.reserve(id, wanted, copies_) : 0;
  if (rows == 0) {
    return;
  }
  const auto tokens = sequences_.tokens(id).subspan(position, rows);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  segments_.push_back({.first_row = first_row,
                       .rows = rows,
                       .position = position,
                       .pages = sequences_.pages(id).first(divide_up(position + rows, page_tokens)),
                       .state = id});
  owners_.push_back(id);
  for (const auto& [sequence, length, slot] : wanted_snapshots_) {
    if (sequence == id && length <= position + rows) {
      snapshots_.push_back({.row = first_row + length - position - 1, .state = slot});
    }
  }
  for (int row = silent_rows; row < rows; ++row) {
    requests_.push_back({.row = first_row + row, .selection = request.selection});
    outputs_.push_back({.sequence = id, .position = position + row});
    adjustments_ += static_cast<int>(request.selection.adjustments.size());
  }
}

int Scheduler::output_room(const Selection& selection) const {
  const int room = limits_.outputs - static_cast<int>(requests_.size());
  const int each = static_cast<int>(selection.adjustments.size());
  return each == 0 ? room : std::min(room, (limits_.adjustments - adjustments_) / each);
}

}  // namespace kamerton
