#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "engine/sequences.h"
#include "models/media_input.h"

namespace kamerton {

/// The prediction of the token that follows `position` in a sequence, or else the embedding of the
/// sequence that ends there, or its state.
struct Output {
  SequenceId sequence = 0;
  int position = 0;
  Prediction prediction;
  std::span<const float> embedding;
};

/// What a sequence's uncached tokens are to be run for.
struct Submission {
  const EntryPoint* entry = nullptr;
  bool whole = false;            ///< They must not be cut into chunks.
  std::span<const float> input;  ///< Their rows, if the entry point takes any.
  int outputs = 0;               ///< How many of the last yield predictions.
  Selection selection;
  /// If not empty, the tokens run tentatively, and each yields a prediction by its own selection.
  std::span<const Selection> selections;
  /// If not empty, each prediction's logits start with those of its own token here.
  std::span<const Token> targets;
  bool yields_state = false;  ///< See Engine::submit_for_state.
};

/// A batch, with the memory that it views, and what must be done before it runs.
struct PlannedBatch {
  const EntryPoint* entry = nullptr;
  std::span<const float> input;
  Sequences::PageCopies copies;

  std::vector<Token> tokens;
  std::vector<Segment> segments;  ///< A segment's state is its sequence's id.
  std::vector<OutputRequest> requests;
  std::vector<Segment> memories;
  std::vector<Snapshot> snapshots;
  std::vector<Output> outputs;     ///< By request.
  std::vector<bool> yields_state;  ///< Likewise.
  std::vector<MediaRun> media;
  std::vector<float> media_rows;   ///< Those of each run in turn.
  std::vector<Place> places;       ///< Filled only if the model takes media.
  std::vector<Place> span_shifts;  ///< Filled only if it has an indexer too.
  bool has_grids = false;
  int adjustments = 0;
  Phase phase = Phase::prompt;

  [[nodiscard]] std::size_t states() const { return std::ranges::count(yields_state, true); }
  /// Then it needs no logits.
  [[nodiscard]] bool only_states() const { return states() > 0 && states() == outputs.size(); }
  [[nodiscard]] Batch batch() const {
    return {tokens,     segments, requests, memories,
            snapshots,  phase,    media,    has_grids ? places : std::span<const Place>(),
            span_shifts};
  }
};

/// Cuts the sequences' uncached tokens into steps. Sequences that are generating go first, and
/// prompts fill the step's remaining rows, in chunks. Every other step starts with the prompt that
/// has the fewest tokens left, and the rest with the oldest, so neither a short one nor a long one
/// waits for the other to end.
///
/// A step is one batch, or two if its prompts run apart: they do if few rows are generating, or if
/// they are for another entry point. It allocates only when built.
class Scheduler {
 public:
  Scheduler(Sequences& sequences, const StageLimits& limits, std::optional<MediaUse> media = {});

  /// Queues a sequence's uncached tokens. It replaces any earlier submission for that sequence.
  void enqueue(SequenceId id, const Submission& submission);
  /// See Engine::take_snapshot.
  void request_snapshot(SequenceId id, int length, StateId slot);
  /// Withdraws a sequence's tokens and snapshots.
  void cancel(SequenceId id);
  [[nodiscard]] bool idle() const { return queue_.empty(); }

  /// Builds the next batch of a step of at most `step_rows`, and reserves its pages. It is null if
  /// no queued sequence can get a page. It stays valid while one more is planned.
  PlannedBatch* plan(int step_rows);
  /// Whether the last batch left its step's prompts to the next.
  [[nodiscard]] bool prompts_follow() const { return rows_before_prompts_ > 0; }
  /// Records that a batch has run, and says whose each prediction is.
  std::span<const Output> commit(PlannedBatch& planned, std::span<const Prediction> predictions);

 private:
  struct Request {
    SequenceId sequence = 0;
    Submission submission;
    int first_output = 0;  ///< A position.
    bool generating = false;
  };

  struct SnapshotRequest {
    SequenceId sequence = 0;
    int length = 0;
    StateId slot = 0;
  };

  PlannedBatch& begin_batch();
  /// Null if no prompt is queued.
  [[nodiscard]] const Request* first_prompt() const;
  void add_prompts(PlannedBatch& planned, int max_rows);
  void add_segment(PlannedBatch& planned, const Request& request, int max_rows);
  /// The most of the next `rows` that do not end inside a span whose rows must run together.
  [[nodiscard]] int whole_spans(SequenceId id, int rows) const;
  /// Completes the last segment.
  void add_media(PlannedBatch& planned) const;
  void add_memory(PlannedBatch& planned, SequenceId memory, int rows) const;
  [[nodiscard]] bool has_pages_for(SequenceId id) const;
  [[nodiscard]] int output_room(const PlannedBatch& planned, const Selection& selection) const;

  Sequences& sequences_;
  StageLimits limits_;
  std::optional<MediaUse> media_;
  /// Oldest sequence first, but those that share a memory are together, to read it together.
  std::vector<Request> queue_;
  std::vector<SnapshotRequest> wanted_snapshots_;
  bool shortest_first_ = false;
  int rows_before_prompts_ = 0;  ///< What the step's first batch took, if its second is due.
  std::array<PlannedBatch, 2> batches_;
  std::size_t latest_ = 0;
};

}  // namespace kamerton
