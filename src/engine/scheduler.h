#pragma once

#include <span>
#include <vector>

#include "backends/backend.h"
#include "engine/sequences.h"

namespace kamerton {

/// The prediction of the token that follows `position` in a sequence, or else the embedding of the
/// sequence that ends there.
struct Output {
  SequenceId sequence = 0;
  int position = 0;
  Prediction prediction;
  std::span<const float> embedding;
};

/// Cuts the sequences' uncached tokens into batches. Sequences that are generating go first, and
/// prompts fill the remaining rows, in chunks. Every other batch starts with the prompt that has
/// the fewest tokens left, and the rest with the oldest, so neither a short one nor a long one
/// waits for the other to end. It allocates only when built.
class Scheduler {
 public:
  /// With `whole`, a sequence is never cut into chunks. A sequence's state slot is its id.
  Scheduler(Sequences& sequences, const StageLimits& limits, bool whole);

  /// Queues a sequence's uncached tokens, of which the last `outputs` yield predictions. It
  /// replaces any earlier request for that sequence.
  void enqueue(SequenceId id, int outputs, const Selection& selection);
  /// See Engine::take_snapshot.
  void request_snapshot(SequenceId id, int length, StateId slot);
  /// Withdraws a sequence's tokens and snapshots.
  void cancel(SequenceId id);
  [[nodiscard]] bool idle() const { return queue_.empty(); }

  /// Builds the next batch, of at most `max_rows`, and reserves its pages. It is empty if the queue
  /// is, or if no queued sequence can get a page.
  Batch plan(int max_rows);
  /// The pages to copy before the planned batch runs.
  [[nodiscard]] std::span<const PageCopy> copies() const { return copies_; }
  /// Records that the planned batch has run, and says whose each prediction is.
  std::span<const Output> commit(std::span<const Prediction> predictions);

 private:
  struct Request {
    SequenceId sequence = 0;
    int first_output = 0;  ///< A position.
    Selection selection;
    bool generating = false;
  };

  struct SnapshotRequest {
    SequenceId sequence = 0;
    int length = 0;
    StateId slot = 0;
  };

  /// Null if no prompt is queued.
  [[nodiscard]] const Request* shortest_prompt() const;
  void add_segment(const Request& request, int max_rows);
  [[nodiscard]] int output_room(const Selection& selection) const;

  Sequences& sequences_;
  StageLimits limits_;
  bool whole_;
  std::vector<Request> queue_;  ///< Oldest sequence first.
  std::vector<SnapshotRequest> wanted_snapshots_;
  bool shortest_first_ = false;

  // The planned batch.
  std::vector<Token> tokens_;
  std::vector<Segment> segments_;
  std::vector<SequenceId> owners_;  ///< By segment.
  std::vector<OutputRequest> requests_;
  std::vector<Output> outputs_;  ///< By request.
  std::vector<Snapshot> snapshots_;
  std::vector<PageCopy> copies_;
  int adjustments_ = 0;
};

}  // namespace kamerton
