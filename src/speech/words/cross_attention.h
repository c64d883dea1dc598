#pragma once

#include <map>
#include <span>
#include <vector>

#include "models/whisper.h"
#include "speech/batcher.h"

namespace kamerton::speech {

/// Runs a text over an encoded window once more, and fetches the queries and keys of some heads of
/// its cross attention. No back end stores attention's weights, so the host works them out.
class CrossAttention final : public Task {
 public:
  /// `tokens` start at the start token. The views must outlive it.
  CrossAttention(const WhisperModel& model, std::span<const AlignmentHead> heads, SequenceId window,
                 std::span<const Token> tokens);

  void start(Engine& engine) override;
  void advance(Engine& /*engine*/, std::span<const Output> /*outputs*/) override {}
  [[nodiscard]] bool done() const override { return !keys_.empty(); }
  void release(Engine& engine) override;

  [[nodiscard]] int heads() const { return static_cast<int>(heads_.size()); }
  /// Once it is done, on any thread: one head's weights for the last `rows` tokens, as
  /// [rows][audio_context].
  [[nodiscard]] std::vector<float> weights(int index, int rows) const;

 private:
  void fetch_keys(Engine& engine);

  const WhisperModel& model_;
  std::span<const AlignmentHead> heads_;
  SequenceId window_;
  std::span<const Token> tokens_;
  std::optional<SequenceId> sequence_;
  std::map<int, std::vector<float>> queries_;  ///< By layer: [tokens][width].
  WeightFormat key_format_ = WeightFormat::f16;
  std::vector<std::vector<std::byte>> keys_;  ///< Of each head: [audio_context][head width].
};

}  // namespace kamerton::speech
