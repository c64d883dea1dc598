#pragma once

#include <memory>
#include <random>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "service/speculation/controller.h"
#include "service/speculation/options.h"

namespace kamerton {

/// An engine's drafters. In each step it picks a drafter and a depth for each sequence, by what
/// rows and drafts have lately cost and how often such drafts were right. It makes none if plain
/// decode would be as fast.
class Speculator {
 public:
  /// `draft_engine` runs the draft model, or is null. Both engines must outlive it.
  Speculator(Engine& engine, Engine* draft_engine, SpeculationOptions options);

  [[nodiscard]] bool active() const { return !drafters_.empty(); }
  /// See Drafter::begin.
  void begin(SequenceId sequence, const CacheScope& scope, bool may_reuse);
  /// Fills in the drafts, each up to its `most`, for a batch that has `rows` without them and may
  /// take `spare_rows` more.
  void draft(std::span<Draft* const> drafts, int rows, int spare_rows);
  /// Whether a sequence keeps its draft number `depth`, given the token that its reply has taken.
  bool accepts(const Draft& draft, int depth, Token taken);
  void learn(const Draft& draft, int accepted) { drafters_[draft.drafter]->learn(draft, accepted); }
  void record_batch(int rows, Seconds time) { costs_.record(rows, time); }

 private:
  /// Each sequence's drafter, and its drafts.
  struct Plan {
    std::array<int, max_decode_rows> drafters{};
    Allotment allotment;
  };

  [[nodiscard]] Plan best_plan(int rows, int spare_rows) const;
  [[nodiscard]] Plan fixed_plan(int spare_rows) const;
  /// Where drafter `costly` makes up to `depth` tokens, and each sequence may take a free one's.
  [[nodiscard]] Plan plan_with(int costly, int depth, int rows, int spare_rows) const;

  SpeculationOptions options_;
  std::vector<std::unique_ptr<Drafter>> drafters_;  ///< The context's is first, if it is there.
  bool has_context_;
  BatchCosts costs_;
  std::vector<std::vector<Forecast>> forecasts_;  ///< [drafter][sequence of this step]
  std::vector<Draft*> chosen_;
  std::minstd_rand random_;
};

}  // namespace kamerton
