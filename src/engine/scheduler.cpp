#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace kamerton {

Scheduler::Scheduler(Sequences& sequences, const StageLimits& limits, std::optional<MediaUse> media)
    : sequences_(sequences), limits_(limits), media_(media) {
  queue_.reserve(limits.segments);
  wanted_snapshots_.reserve(limits.states);
  for (PlannedBatch& planned : batches_) {
    for (const CacheGroup group : paged_groups) {
      planned.copies[group].reserve(limits.segments);
    }
    planned.tokens.reserve(limits.rows);
    planned.segments.reserve(limits.segments);
    planned.requests.reserve(limits.outputs);
    planned.memories.reserve(limits.segments);
    planned.snapshots.reserve(limits.states);
    planned.outputs.reserve(limits.outputs);
    planned.yields_state.reserve(limits.outputs);
    if (media) {
      planned.media.reserve(limits.rows);
      planned.media_rows.reserve(static_cast<std::size_t>(limits.rows) * media->width);
      planned.places.reserve(limits.rows);
      planned.span_shifts.reserve(limits.rows);
    }
  }
}

void Scheduler::enqueue(SequenceId id, const Submission& submission) {
  const int uncached = sequences_.uncached(id);
  const Selection& selection = submission.selection;
  KAMERTON_ASSERT(submission.outputs >= 0 && submission.outputs <= uncached);
  KAMERTON_ASSERT(std::ssize(selection.adjustments) <= limits_.adjustments);
  KAMERTON_ASSERT(selection.candidates >= 1 && selection.candidates <= max_candidates);
  std::erase_if(queue_, [&](const Request& request) { return request.sequence == id; });
  if (uncached == 0) {
    return;
  }
  const auto age = [&](SequenceId any) {
    return std::pair(sequences_.birth(sequences_.memory(any).value_or(any)), sequences_.birth(any));
  };
  const auto younger = std::ranges::find_if(
      queue_, [&](const Request& request) { return age(request.sequence) > age(id); });
  queue_.insert(younger, {.sequence = id,
                          .submission = submission,
                          .first_output = sequences_.cached(id) + uncached - submission.outputs,
                          .generating = (uncached == 1 && submission.outputs == 1 &&
                                         submission.targets.empty()) ||
                                        !submission.selections.empty()});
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

PlannedBatch* Scheduler::plan(int step_rows) {
  step_rows = std::min(step_rows, limits_.rows);
  PlannedBatch& planned = begin_batch();
  if (const int taken = std::exchange(rows_before_prompts_, 0); taken > 0) {
    const Request* first = first_prompt();
    add_prompts(planned,
                first != nullptr && first->submission.whole ? step_rows : step_rows - taken);
    return planned.segments.empty() ? nullptr : &planned;
  }
  for (const Request& request : queue_) {
    if (request.generating) {
      add_segment(planned, request, step_rows);
    }
  }
  const auto generating = static_cast<int>(planned.tokens.size());
  if (generating > 0 && generating <= max_decode_rows && planned.memories.empty() &&
      planned.snapshots.empty()) {
    planned.phase = Phase::decode;
  }
  KAMERTON_ASSERT(planned.phase == Phase::decode ||
                  planned.segments.size() == planned.tokens.size());
  if (const Request* first = first_prompt();
      first != nullptr && generating > 0 &&
      (generating <= max_decode_rows || first->submission.entry != planned.entry)) {
    rows_before_prompts_ = generating;
  } else {
    add_prompts(planned, step_rows);
  }
  return planned.segments.empty() ? nullptr : &planned;
}

PlannedBatch& Scheduler::begin_batch() {
  latest_ = (latest_ + 1) % batches_.size();
  PlannedBatch& planned = batches_.at(latest_);
  planned.entry = nullptr;
  planned.input = {};
  for (const CacheGroup group : paged_groups) {
    planned.copies[group].clear();
  }
  planned.tokens.clear();
  planned.segments.clear();
  planned.requests.clear();
  planned.memories.clear();
  planned.snapshots.clear();
  planned.outputs.clear();
  planned.yields_state.clear();
  planned.media.clear();
  planned.media_rows.clear();
  planned.places.clear();
  planned.span_shifts.clear();
  planned.has_grids = false;
  planned.adjustments = 0;
  planned.phase = Phase::prompt;
  return planned;
}

const Scheduler::Request* Scheduler::first_prompt() const {
  const Request* first = nullptr;
  for (const Request& request : queue_) {
    const bool shorter =
        first != nullptr && shortest_first_ &&
        sequences_.uncached(request.sequence) < sequences_.uncached(first->sequence);
    if (!request.generating && (first == nullptr || shorter)) {
      first = &request;
    }
  }
  return first;
}

void Scheduler::add_prompts(PlannedBatch& planned, int max_rows) {
  const Request* first = first_prompt();
  // A prompt that runs whole is over in one step, so none waits for long.
  shortest_first_ = first != nullptr && !shortest_first_ && !first->submission.whole;
  if (first != nullptr) {
    add_segment(planned, *first, max_rows);
  }
  for (const Request& request : queue_) {
    if (!request.generating && &request != first) {
      add_segment(planned, request, max_rows);
    }
  }
}

void Scheduler::add_segment(PlannedBatch& planned, const Request& request, int max_rows) {
  const Submission& submission = request.submission;
  const SequenceId id = request.sequence;
  // Rows of input are not gathered, so a batch has those of one sequence.
  if (planned.entry != nullptr && (planned.entry != submission.entry || !planned.input.empty())) {
    return;
  }
  const int first_row = static_cast<int>(planned.tokens.size());
  const int position = sequences_.cached(id);
  const int silent_rows = std::max(request.first_output - position, 0);
  const bool tentative = !submission.selections.empty();
  const int wanted = std::min({sequences_.uncached(id), max_rows - first_row,
                               silent_rows + output_room(planned, submission.selection)});
  if (submission.whole && (wanted < sequences_.uncached(id) || !has_pages_for(id))) {
    return;
  }
  const int rows = wanted > 0 ? whole_spans(id, sequences_.reservable(id, wanted)) : 0;
  if (rows == 0) {
    return;
  }
  sequences_.reserve(id, rows, planned.copies);
  planned.entry = submission.entry;
  planned.input = submission.input;
  const auto tokens = sequences_.tokens(id).subspan(position, rows);
  planned.tokens.insert(planned.tokens.end(), tokens.begin(), tokens.end());
  planned.segments.push_back({.first_row = first_row,
                              .rows = rows,
                              .position = position,
                              .pages = sequences_.pages(id),
                              .state = id,
                              .window_pages = sequences_.pages(id, CacheGroup::windowed),
                              .adapter_scales = sequences_.adapter_scales(id)});
  add_media(planned);
  if (const std::optional<SequenceId> memory = sequences_.memory(id)) {
    add_memory(planned, *memory, rows);
  }
  for (const auto& [sequence, length, slot] : wanted_snapshots_) {
    if (sequence == id && length <= position + rows) {
      planned.snapshots.push_back({.row = first_row + length - position - 1, .state = slot});
    }
  }
  for (int row = silent_rows; row < rows; ++row) {
    Selection selection = tentative ? submission.selections[row] : submission.selection;
    if (!submission.targets.empty()) {
      selection.logits_from = submission.targets[position + row - request.first_output];
    }
    planned.requests.push_back({.row = first_row + row, .selection = selection});
    planned.outputs.push_back({.sequence = id, .position = position + row});
    planned.yields_state.push_back(submission.yields_state);
    planned.adjustments += static_cast<int>(selection.adjustments.size());
  }
}

int Scheduler::whole_spans(SequenceId id, int rows) const {
  if (!media_ || media_->both_ways == MediaUse::BothWays::never) {
    return rows;
  }
  const int position = sequences_.cached(id);
  const MediaSpan* next = sequences_.media(id).at(position + rows);
  return next != nullptr ? std::max(next->begin - position, 0) : rows;
}

void Scheduler::add_media(PlannedBatch& planned) const {
  if (!media_) {
    return;
  }
  const Segment& segment = planned.segments.back();
  const MediaSpans& spans = sequences_.media(segment.state);
  const int end = segment.position + segment.rows;
  for (int position = segment.position; position < end; ++position) {
    planned.places.push_back(spans.place_of(position));
    if (const int tokens = media_->index_span_tokens; tokens > 0) {
      const int first = position - position % tokens;
      const auto [time, height, width] = spans.place_of(first);
      planned.span_shifts.push_back({time - first, height - first, width - first});
    }
  }
  planned.has_grids |= spans.has_grids();
  for (const MediaSpan& span : spans.from(segment.position)) {
    if (span.begin >= end) {
      break;
    }
    const int first = std::max(span.begin, segment.position);
    const MediaRun run{segment.first_row + first - segment.position,
                       std::min(span.end(), end) - first};
    const std::ptrdiff_t width = media_->width;
    KAMERTON_ASSERT(span.rows && std::ssize(*span.rows) == span.length * width);
    const auto values =
        std::span(*span.rows).subspan((first - span.begin) * width, run.rows * width);
    planned.media.push_back(run);
    planned.media_rows.insert(planned.media_rows.end(), values.begin(), values.end());
    std::ranges::fill(std::span(planned.tokens).subspan(run.first_row, run.rows), media_->stand_in);
  }
}

void Scheduler::add_memory(PlannedBatch& planned, SequenceId memory, int rows) const {
  if (planned.memories.empty() || planned.memories.back().state != memory) {
    planned.memories.push_back({.first_row = planned.segments.back().first_row,
                                .position = sequences_.cached(memory),
                                .pages = sequences_.pages(memory),
                                .state = memory});
  }
  planned.memories.back().rows += rows;
}

bool Scheduler::has_pages_for(SequenceId id) const {
  return std::ranges::all_of(sequences_.groups(), [&](CacheGroup group) {
    return sequences_.missing_pages(id, limits_.context, group) <= sequences_.pool(group).free();
  });
}

int Scheduler::output_room(const PlannedBatch& planned, const Selection& selection) const {
  const int room = limits_.outputs - static_cast<int>(planned.requests.size());
  const int each = static_cast<int>(selection.adjustments.size());
  return each == 0 ? room : std::min(room, (limits_.adjustments - planned.adjustments) / each);
}

std::span<const Output> Scheduler::commit(PlannedBatch& planned,
                                          std::span<const Prediction> predictions) {
  KAMERTON_ASSERT(predictions.size() == (planned.only_states() ? 0 : planned.outputs.size()));
  for (const Segment& segment : planned.segments) {
    sequences_.advance(segment.state, segment.rows);
  }
  std::erase_if(queue_,
                [&](const Request& request) { return sequences_.uncached(request.sequence) == 0; });
  std::erase_if(wanted_snapshots_, [&](const SnapshotRequest& request) {
    return request.length <= sequences_.cached(request.sequence);
  });
  for (std::size_t index = 0; index < predictions.size(); ++index) {
    planned.outputs[index].prediction = predictions[index];
  }
  return planned.outputs;
}

}  // namespace kamerton
