#pragma once

#include <optional>
#include <span>

#include "models/whisper.h"
#include "speech/batcher.h"
#include "speech/language_vote.h"
#include "speech/token_rules.h"

/// The short tasks of a window, and what they share with its Search.
namespace kamerton::speech {

/// A new sequence of text that listens to an encoded window.
SequenceId create_listener(Engine& engine, SequenceId window);

/// A sequence's prediction, or null if the batch has none for it. Throws DeviceError if its logits
/// are not finite.
const Prediction* find_prediction(const Engine& engine, std::span<const Output> outputs,
                                  SequenceId sequence);

/// Makes the sequence `window` the memory of these features.
class Encoding final : public Task {
 public:
  Encoding(const WhisperModel& model, SequenceId window, std::span<const float> features)
      : model_(model), window_(window), features_(features) {}

  void start(Engine& engine) override;
  void advance(Engine& engine, std::span<const Output> outputs) override;
  [[nodiscard]] bool done() const override { return done_; }
  void release(Engine& engine) override;

 private:
  const WhisperModel& model_;
  SequenceId window_;
  std::span<const float> features_;
  bool done_ = false;
};

/// Asks the model which language an encoded window is in.
class LanguageQuery final : public Task {
 public:
  LanguageQuery(const SpecialTokens& specials, SequenceId window);

  void start(Engine& engine) override;
  void advance(Engine& engine, std::span<const Output> outputs) override;
  [[nodiscard]] bool done() const override { return guess_.has_value(); }
  void release(Engine& engine) override;

  [[nodiscard]] LanguageGuess guess() const { return guess_.value(); }

 private:
  const SpecialTokens& specials_;
  SequenceId window_;
  TokenMask languages_;
  std::optional<SequenceId> sequence_;
  std::optional<LanguageGuess> guess_;
};

}  // namespace kamerton::speech
