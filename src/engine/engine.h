#pragma once

#include <span>

#include "engine/pipeline.h"
#include "engine/placement.h"
#include "engine/scheduler.h"
#include "engine/sequences.h"
#include "engine/work.h"
#include "models/model.h"

namespace kamerton {

/// A model loaded on its devices, with the sequences that it is working on. Submit tokens to any
/// number of sequences, then call `step` until `idle`. Once built it allocates nothing. One thread
/// at a time may use it.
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

  /// Throws ResourceError if every sequence is in use.
  SequenceId create() { return sequences_.create(); }
  /// A sequence that shares the parent's cached tokens, at no cost until one of the two grows.
  SequenceId fork(SequenceId parent) { return sequences_.fork(parent); }
  void release(SequenceId id);
  /// Keeps at most `length` cached tokens, and drops any that have not run yet.
  void truncate(SequenceId id, int length);
  /// Everything submitted and not truncated. The view stays valid while the sequence grows.
  [[nodiscard]] std::span<const Token> tokens(SequenceId id) const { return sequences_.tokens(id); }
  [[nodiscard]] int free_pages() const { return sequences_.free_pages(); }

  /// Appends tokens for later steps to run. The last `outputs` of them each yield a prediction, so
  /// what `selection` views must last until then. Throws ArgumentError for a token outside the
  /// vocabulary or the context.
  void submit(SequenceId id, std::span<const Token> tokens, const Selection& selection = {},
              int outputs = 1);
  [[nodiscard]] bool idle() const { return scheduler_.idle(); }

  /// Runs one batch. Its outputs, of which a chunk of a prompt may have none, are valid until the
  /// next step. Throws ResourceError if no waiting sequence can get a cache page.
  std::span<const Output> step();

  /// Makes steps smaller than the limits allow.
  void set_step_rows(int rows) { step_rows_ = rows; }
  /// While `op_seconds` is not empty, steps run op by op and add each op's time to its element.
  void set_profile(std::span<double> op_seconds) { op_seconds_ = op_seconds; }
  /// What the steps since the last call have done.
  Tally take_tally();
  [[nodiscard]] Work work(const Tally& tally, OpRange ops) const;

 private:
  const Model& model_;
  Placement placement_;
  Pipeline pipeline_;
  Sequences sequences_;
  Scheduler scheduler_;
  int step_rows_;
  std::span<double> op_seconds_;
  Tally tally_;
};

}  // namespace kamerton
