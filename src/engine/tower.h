#pragma once

#include <span>
#include <vector>

#include "engine/pipeline.h"
#include "engine/placement.h"
#include "models/model.h"
#include "models/tower_input.h"

namespace kamerton {

/// A model that turns whole sequences of rows into other rows, and remembers nothing, loaded on one
/// device. It runs one batch at a time: `add` its sequences, `advance` until that returns true, and
/// `take` the results.
class Tower {
 public:
  /// Puts a model on the first of `targets` if it fits there, and otherwise on `host`. Its longest
  /// sequence has that many rows and outputs.
  static Placement place(const Model& model, int most_rows, int most_outputs, const Device& host,
                         std::span<const Device* const> targets, const EngineOptions& options);

  /// Loads the weights. The model and the placement's devices must outlive the tower.
  Tower(const Model& model, Placement placement);

  [[nodiscard]] const Placement& placement() const { return placement_; }
  /// Whether the batch has room for a sequence like the longest.
  [[nodiscard]] bool has_room() const;
  /// Adds a sequence with that many outputs to the batch, which must not have started. It may take
  /// the sequence's floats, and leave it other memory to fill.
  void add(TowerInput& sequence, int outputs);
  /// Runs the batch, or on the CPU its next layer, so that the caller can do other work between.
  /// Returns whether it is finished.
  bool advance();
  /// The rows of each sequence of a finished batch. The next batch may then be filled.
  std::vector<std::vector<float>> take();
  /// Forgets the batch.
  void clear();

 private:
  [[nodiscard]] const EntryPoint& entry() const { return model_.text(); }
  [[nodiscard]] const StageLimits& limits() const { return placement_.options.limits; }
  [[nodiscard]] Batch batch() const;

  const Model& model_;
  Placement placement_;
  Pipeline pipeline_;
  std::vector<PageId> pages_;  ///< In order, so that each sequence's are a part of them.

  std::vector<Segment> segments_;
  std::vector<int> output_counts_;  ///< By segment.
  std::vector<Token> tokens_;
  std::vector<OutputRequest> outputs_;
  std::vector<Place> places_;
  std::vector<std::vector<float>> inputs_;  ///< The first sequence replaces what they hold.
  int used_pages_ = 0;
  int next_op_ = 0;
};

}  // namespace kamerton
