#pragma once

#include "base/token.h"

namespace kamerton::voice {

/// The tokens of LFM2's vocabulary that pass the turn from text to speech.
inline constexpr Token audio_start_token = 128;
inline constexpr Token text_end_token = 130;

constexpr bool passes_turn(Token token) {
  return token == audio_start_token || token == text_end_token;
}

enum class Mode {
  reading,      ///< Speech alone, after a prompt that ends with `audio_start_token`.
  sequential,   ///< Text, and speech from each `audio_start_token` until it ends.
  interleaved,  ///< Runs of each in turn until `text_end_token`, and then the rest of the speech.
};

/// The lengths of those runs.
struct Interleaving {
  int tokens = 0;
  int frames = 0;
};

/// Says whether a reply goes on with a token or with a frame.
class Turns {
 public:
  Turns(Mode mode, Interleaving runs);

  [[nodiscard]] bool speaks_next() const { return speaking_; }
  void pass_token(Token token);
  void pass_frame(bool ends_speech);

 private:
  Mode mode_;
  Interleaving runs_;
  bool speaking_;
  bool text_ended_ = false;
  int left_;  ///< Of the run. Speech that ends early leaves the rest of its run to text.
};

}  // namespace kamerton::voice
