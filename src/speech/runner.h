#pragma once

#include <span>
#include <utility>
#include <vector>

#include "engine/pipeline.h"
#include "engine/sequences.h"
#include "models/whisper.h"
#include "speech/transcriber.h"

namespace kamerton::speech {

/// Tokens that continue one sequence of text, and yield one prediction.
struct Turn {
  SequenceId sequence = 0;
  int slot = 0;  ///< Where the window that it listens to was encoded.
  std::span<const Token> tokens;
  Selection selection;
};

/// These two are what `place` needs for a speech model. The second throws ArgumentError for a
/// capacity that no step can hold.
EngineOptions with_whole_windows(EngineOptions options);
Capacity capacity_for(const WhisperModel& model, SpeechCapacity capacity);

/// Whisper's two entry points on their devices. It has a *slot* of cache pages for each window.
class Runner {
 public:
  /// The model and the registry must outlive the runner.
  Runner(const WhisperModel& model, DeviceRegistry& registry, const EngineOptions& options,
         SpeechCapacity capacity);

  [[nodiscard]] const WhisperModel& model() const { return model_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }
  [[nodiscard]] Sequences& sequences() { return sequences_; }

  void encode(int slot, std::span<const float> features);
  /// Yields a prediction for each turn, valid until the next call. Neighbours with the same slot
  /// read its pages together. Throws DeviceError if logits are not finite.
  std::span<const Prediction> decode(std::span<const Turn> turns);

 private:
  const WhisperModel& model_;
  Placement placement_;
  Pipeline pipeline_;
  Sequences sequences_;
  std::vector<std::vector<PageId>> slots_;
  std::vector<Token> tokens_;
  std::vector<Segment> segments_;
  std::vector<Segment> memories_;
  std::vector<OutputRequest> outputs_;
  std::vector<PageCopy> copies_;
};

/// Owns one of a runner's sequences.
class TextSequence {
 public:
  explicit TextSequence(Sequences& sequences) : TextSequence(sequences, sequences.create()) {}
  TextSequence(TextSequence&& other) noexcept
      : sequences_(std::exchange(other.sequences_, nullptr)), id_(other.id_) {}
  TextSequence& operator=(TextSequence&& other) noexcept {
    std::swap(sequences_, other.sequences_);
    std::swap(id_, other.id_);
    return *this;
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): the sequence is in use, so nothing is thrown.
  ~TextSequence() {
    if (sequences_ != nullptr) {
      sequences_->release(id_);
    }
  }

  [[nodiscard]] SequenceId id() const { return id_; }
  [[nodiscard]] TextSequence fork() const { return {*sequences_, sequences_->fork(id_)}; }

 private:
  TextSequence(Sequences& sequences, SequenceId id) : sequences_(&sequences), id_(id) {}

  Sequences* sequences_;
  SequenceId id_;
};

}  // namespace kamerton::speech
