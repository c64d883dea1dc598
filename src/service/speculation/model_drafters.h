#pragma once

#include <optional>
#include <vector>

#include "engine/engine.h"
#include "service/speculation/drafter.h"

namespace kamerton {

/// Learns only from the drafts that it makes, so what it has learnt fades while it is idle, and it
/// is tried again.
class LearningDrafter : public Drafter {
 public:
  explicit LearningDrafter(int sequences) : records_(sequences) {}

  void begin(SequenceId sequence, const CacheScope& scope, bool may_reuse) override;
  Forecast forecast(SequenceId sequence) override;
  void learn(const Draft& draft, int accepted) final;

 protected:
  /// As a wrong draft would, this makes way for the other drafters.
  void record_failure(SequenceId sequence);

 private:
  /// What a sequence has shown. Each has a rate for a first draft, and one for a later draft.
  struct Record {
    CacheScope scope;
    std::array<Rate, 2> in_reply;
    std::array<Rate, 2> in_scope;
  };

  std::vector<Record> records_;  ///< By sequence.
};

/// Drafts a token at a time, with one batch of some network for each.
class NetworkDrafter : public LearningDrafter {
 public:
  NetworkDrafter(const Engine& target, float least_probability);

  [[nodiscard]] int usual_depth() const final;
  [[nodiscard]] Seconds time_for(int depth, int /*sequences*/) const final {
    return depth * time_per_token_;
  }
  void draft(std::span<Draft* const> drafts) final;

 protected:
  enum class Readiness { ready, catching_up, out_of_room };

  virtual Readiness prepare(SequenceId /*sequence*/) { return Readiness::ready; }
  /// As Engine::draft.
  virtual std::span<const Prediction> guess(std::span<const SequenceId> sequences,
                                            std::span<const Token> tokens, int depth) = 0;
  virtual void finish() {}

 private:
  const Engine& target_;
  float least_probability_;
  Seconds time_per_token_{};
};

/// The model's own head for multi-token prediction, or Gemma's assistant.
class HeadDrafter final : public NetworkDrafter {
 public:
  HeadDrafter(Engine& engine, float least_probability)
      : NetworkDrafter(engine, least_probability), engine_(engine) {}

 private:
  Readiness prepare(SequenceId sequence) override {
    return engine_.can_draft(sequence) ? Readiness::ready : Readiness::catching_up;
  }
  std::span<const Prediction> guess(std::span<const SequenceId> sequences,
                                    std::span<const Token> tokens, int depth) override {
    return engine_.draft(sequences, tokens, depth);
  }

  Engine& engine_;
};

/// A smaller model on an engine of its own. For each of the target's sequences it has one that
/// follows the text, and guesses run on a fork of that, so nothing is ever wound back.
class ModelDrafter final : public NetworkDrafter {
 public:
  /// What its engine needs, for a target of that capacity.
  static Capacity capacity_for(const Capacity& target);

  ModelDrafter(const Engine& target, Engine& engine, float least_probability);

  void begin(SequenceId sequence, const CacheScope& scope, bool may_reuse) override;
  /// Its overhead is the time to catch up with the text, spread over the steps that are to come.
  Forecast forecast(SequenceId sequence) override;

 private:
  struct Follower {
    SequenceId text = 0;
    std::optional<SequenceId> guesses;
    std::optional<CacheScope> scope;
    int steps = 0;  ///< Of the reply so far.
  };

  Readiness prepare(SequenceId sequence) override;
  std::span<const Prediction> guess(std::span<const SequenceId> sequences,
                                    std::span<const Token> tokens, int depth) override;
  void finish() override;
  /// Submits the target's tokens that the follower lacks, up to `length`.
  void feed(SequenceId sequence, int length, int outputs);

  const Engine& target_;
  Engine& engine_;
  std::vector<Follower> followers_;
  int promised_pages_ = 0;
  Seconds time_per_row_{};  ///< Of catching up.
  std::vector<Token> backlog_;
  std::array<Candidate, max_decode_rows> best_;
  std::array<Prediction, max_decode_rows> predictions_;
};

}  // namespace kamerton
