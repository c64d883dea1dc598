#pragma once

#include <span>
#include <vector>

#include "speech/reading.h"

namespace kamerton::speech {

/// The text of a window that is still growing. The model hears all of it again as sound arrives,
/// and goes on from the words that have been given out, so none is ever repeated or taken back.
class LiveWindow {
 public:
  /// What has been given out stays under `most_tokens` from one pass to the next.
  explicit LiveWindow(int most_tokens) : most_tokens_(most_tokens) {}

  [[nodiscard]] std::span<const Token> said() const { return tokens_; }
  /// Whether a window is this one's to transcribe.
  [[nodiscard]] bool takes(const Window& window) const { return window.open || !tokens_.empty(); }
  /// Whether it has enough that is new to be worth a pass.
  [[nodiscard]] bool due(const Window& window, std::span<const float> samples) const;

  /// Takes the words that the window's end cannot have cut short. The reading continues `said`, and
  /// has times. The harvest's tokens are those that leave the window.
  Harvest harvest(const Lexicon& lexicon, const Reading& reading, const Window& window,
                  std::span<const float> samples);
  /// For a window with no sound in it. Returns where the next starts.
  std::int64_t pass_over(const Window& window);

 private:
  /// Moves the window's start on, if the speaker has stopped or it has grown long.
  void move_on(const Window& window, std::span<const float> samples, Harvest& harvest);
  void forget_before(std::int64_t sample, Harvest& harvest);

  std::size_t most_tokens_;
  std::vector<Token> tokens_;
  std::vector<TranscriptWord> words_;  ///< Of those tokens.
  std::int64_t said_to_ms_ = 0;        ///< Where the last word that was given out ends.
  std::int64_t heard_to_ = 0;          ///< The window's end at the last pass.
  bool holds_back_ = false;            ///< That pass may have left words for the next.
};

}  // namespace kamerton::speech
