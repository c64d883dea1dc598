#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache_contents.h"
#include "engine/pipeline.h"
#include "engine/placement.h"
#include "engine/pooler.h"
#include "engine/scheduler.h"
#include "engine/sequences.h"
#include "engine/token_types.h"
#include "engine/work.h"
#include "models/model.h"

namespace kamerton {

/// A model loaded on its devices, with the sequences that it is working on. Submit tokens to any
/// number of sequences, then call `step` until `idle`. Once built it allocates nothing, though a
/// stage may for a new shape of batch. One thread at a time may use it.
///
/// To do other work while the devices run, call `launch` in place of `step`, and then `wait` while
/// it is `busy`. A sequence with rows in flight must be left alone until they have been waited for.
class Engine {
 public:
  /// Loads the weights. The model and the placement's devices must outlive the engine.
  Engine(const Model& model, Placement placement);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() = default;

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }
  [[nodiscard]] const StageLimits& limits() const { return placement_.options.limits; }

  /// Its adapters have the scales that they were loaded with. Throws ResourceError if every
  /// sequence is in use.
  SequenceId create();
  /// Gives an empty sequence, and its later forks, other scales.
  void set_adapters(SequenceId id, std::span<const AdapterScale> scales);
  /// Gives an empty sequence, and its later forks, the spans that its `is_media` tokens will stand
  /// for. They must outlast those sequences, and may grow and get their rows between steps.
  void set_media(SequenceId id, const MediaSpans& spans);
  /// A sequence with the parent's cached tokens. They share pages until one of the two grows, but a
  /// recurrent state is copied.
  SequenceId fork(SequenceId parent);
  void release(SequenceId id);
  /// Keeps at most `length` cached tokens, and drops any that have not run yet. It keeps nothing if
  /// that would wind back a recurrent state or a window; PromptCache can restore those.
  void truncate(SequenceId id, int length);
  /// Everything submitted and not truncated. The view stays valid while the sequence grows.
  [[nodiscard]] std::span<const Token> tokens(SequenceId id) const { return sequences_.tokens(id); }
  [[nodiscard]] int free_pages() const { return sequences_.pool().free(); }
  [[nodiscard]] const Sequences& sequences() const { return sequences_; }

  /// Appends tokens for later steps to run. The last `outputs` of them each yield a prediction, so
  /// what `selection` views must last until then. Throws ArgumentError for a token outside the
  /// vocabulary or the context. An embedding model takes a sequence's tokens all at once, and
  /// yields one output for them.
  void submit(SequenceId id, std::span<const Token> tokens, const Selection& selection = {},
              int outputs = 1);
  /// Appends tokens, of which the last yields no prediction. Its output's embedding is the *state*:
  /// the row that the output matrix would normalise and read. The model must take media.
  void submit_for_state(SequenceId id, std::span<const Token> tokens);
  /// Gives a reranker a query and a document. Tokens from `second_type` on are of BERT's second
  /// type, if the model has one. The output's embedding is the score.
  void submit_pair(SequenceId id, std::span<const Token> tokens, int second_type);
  /// Appends a prompt's tokens, of which the last each yield a prediction for one of `targets`: it
  /// has that many candidates, and its logits start with the target's. The targets must last until
  /// then.
  void submit_scored(SequenceId id, std::span<const Token> tokens, std::span<const Token> targets,
                     int candidates);
  /// Appends guesses to a sequence that has one token yet to run. They all run in the next step,
  /// and each yields a prediction by its selection, so those must last until then. The engine's
  /// limits must allow drafts, and the step must have the pages and at most `max_decode_rows` such
  /// rows.
  void submit_drafts(SequenceId id, std::span<const Token> drafts,
                     std::span<const Selection> selections);
  /// Must follow that step: the sequence keeps its first `length` tokens, which include the one
  /// that was no guess.
  void accept(SequenceId id, int length);
  /// Runs the model's draft head, between steps, on sequences that each have one token yet to run.
  /// At `depth` 0 it takes those tokens. At each later depth it takes its last guesses, for the
  /// same sequences or the first few of them. The predictions are valid until the engine's next
  /// batch.
  std::span<const Prediction> draft(std::span<const SequenceId> ids, std::span<const Token> tokens,
                                    int depth);
  /// A head that reads the model's caches needs a cached position that has one before it.
  [[nodiscard]] bool can_draft(SequenceId id) const {
    return !head_borrows_ || sequences_.cached(id) > 1;
  }
  /// A sequence's token that has yet to run, and the places after it.
  struct DraftRows {
    SequenceId sequence = 0;
    int rows = 0;
  };
  /// Runs the model's DFlash drafter likewise, on at most `max_decode_rows` rows in all. Each but a
  /// sequence's first yields a guess at its own token. `gates` receives those of any selector.
  std::span<const Prediction> draft_blocks(std::span<const DraftRows> blocks,
                                           std::span<float> gates);
  /// Makes an empty sequence the memory that `entry` yields for these rows of its input. They must
  /// last until it has run, which it has once the sequence has no uncached tokens.
  void submit_memory(SequenceId id, const EntryPoint& entry, std::span<const float> rows);
  /// Has a sequence's cross attention, and that of its forks, see such a memory.
  void set_memory(SequenceId id, SequenceId memory) { sequences_.set_memory(id, memory); }
  /// Asks for the rows of an activation as they are when an op is about to run.
  struct Tap {
    int op = 0;
    ActivationId activation = 0;
    std::span<float> rows;
  };
  /// Runs tokens as the start of an empty sequence that has a memory, between steps, and only as
  /// far as the last of `taps`, which are in ascending order. The sequence stays empty.
  void probe(SequenceId id, std::span<const Token> tokens, std::span<const Tap> taps);
  [[nodiscard]] bool idle() const { return scheduler_.idle(); }

  /// Runs one batch. Its outputs, of which a chunk of a prompt may have none, are valid until the
  /// next. Throws ResourceError if no waiting sequence can get a cache page.
  std::span<const Output> step();

  /// Starts the one or two batches of a step. Throws as `step` does.
  void launch();
  [[nodiscard]] bool busy() const { return !in_flight_.empty() || prompts_deferred_; }
  /// Finishes the oldest of them. Its outputs are valid until the next call.
  std::span<const Output> wait();
  /// Whether the devices work between those calls. Otherwise `wait` does the work.
  [[nodiscard]] bool asynchronous() const { return pipeline_.asynchronous(); }

  /// Runs a short prompt, one generating sequence and then all of them, so that weights are paged
  /// in and kernels loaded. No sequence may be in use.
  void warm_up();

  /// Throws ArgumentError for a token outside the vocabulary, unless one of the spans holds it. The
  /// first is at `position`.
  void check_tokens(std::span<const Token> tokens, const MediaSpans& spans = {},
                    int position = 0) const;
  /// The most tokens that one sequence can reach, given the context, the pages and, where a
  /// sequence must run whole, the step.
  [[nodiscard]] int longest_sequence() const;
  /// Overrides an embedding model's own pooling.
  void set_pooling(Pooling pooling) { pooler_.value().set_pooling(pooling); }

  // What a prompt cache needs. A sequence's state is in the slot with its id, and the slots past
  // the last sequence's are for snapshots.
  [[nodiscard]] const CacheLayout& layout() const { return layout_; }
  /// Whether a sequence can resume only from a snapshot.
  [[nodiscard]] bool recurrent() const { return needs_snapshots(layout_); }
  [[nodiscard]] PagePool& pool(CacheGroup group) { return sequences_.pool(group); }
  /// Frees the pages that have fallen behind every window. Each step starts with it, so the
  /// prompt cache must take any that it wants between steps.
  void slide_windows() { sequences_.slide_windows(); }
  void copy_slot(CacheGroup group, SlotCopy copy) { pipeline_.copy_slots(group, {&copy, 1}); }
  /// Makes an empty sequence hold `tokens`, given their pages. If the model is `recurrent`, its
  /// state is the caller's to set.
  void adopt(SequenceId id, std::span<const Token> tokens, const Sequences::PageTables& pages);
  /// Has the step that caches a sequence's first `length` tokens copy the state after them into
  /// `slot`. Ask in ascending order. Truncating or releasing the sequence withdraws the request.
  void take_snapshot(SequenceId id, int length, StateId slot) {
    scheduler_.request_snapshot(id, length, slot);
  }

  // Other threads may call these during a step, on a slot that the step leaves alone.
  /// What lies past a page's first `tokens` comes out as zeros.
  void export_slot(CacheSlot slot, int tokens, std::span<std::byte> bytes);
  void import_slot(CacheSlot slot, std::span<const std::byte> bytes) {
    pipeline_.import_slot(slot, bytes);
  }

  /// Makes steps smaller than the limits allow.
  void set_step_rows(int rows) { step_rows_ = rows; }
  /// While `op_seconds` is not empty, steps run op by op and add each op's time to its element.
  void set_profile(std::span<double> op_seconds) { op_seconds_ = op_seconds; }
  /// What the steps since the last call have done.
  Tally take_tally();
  [[nodiscard]] Work work(const Tally& tally, OpRange ops) const;

 private:
  /// Runs rows that lie `skipped` positions past what their sequences have cached.
  std::span<const Prediction> run_drafter(const EntryPoint& entry, std::span<const DraftRows> parts,
                                          int skipped, std::span<const Token> tokens,
                                          int candidates);
  /// For a sequence that is to go on from where its drafters' state was not kept.
  void clear_drafters_state(SequenceId id);
  /// Returns false if the scheduler has no batch to give.
  bool launch_batch();
  void launch_first_batch();
  /// The index of the Linear op that makes the text's logits.
  [[nodiscard]] int output_op() const { return model_.text().ops.end - 2; }
  void read_states(PlannedBatch& planned);
  void abandon_batches() noexcept;

  const Model& model_;
  Placement placement_;
  CacheLayout layout_;
  std::vector<std::byte> blank_state_;  ///< Empty unless drafters alone have a state.
  Pipeline pipeline_;
  Sequences sequences_;
  Scheduler scheduler_;
  std::optional<Pooler> pooler_;
  std::optional<TokenTypes> token_types_;
  bool runs_whole_;
  /// The draft head only reads the model's caches, so it stays at the last cached position.
  bool head_borrows_;
  std::int64_t positions_;                ///< The most that the model has for a text.
  std::vector<PlannedBatch*> in_flight_;  ///< Oldest first.
  /// The step's second batch waits for the first one's states to be read, which it would overwrite.
  bool prompts_deferred_ = false;
  std::vector<float> states_;
  std::vector<std::optional<Segment>> unaccepted_;  ///< By sequence.
  Sequences::PageCopies draft_copies_;
  int step_rows_;
  std::span<double> op_seconds_;
  Tally tally_;
};

}  // namespace kamerton
