#include "voice/turns.h"

namespace kamerton::voice {

Turns::Turns(Mode mode, Interleaving runs)
    : mode_(mode), runs_(runs), speaking_(mode == Mode::reading), left_(runs.tokens) {}

void Turns::pass_token(Token token) {
  if (mode_ != Mode::interleaved) {
    speaking_ = token == audio_start_token;
    return;
  }
  text_ended_ = text_ended_ || token == text_end_token;
  if (--left_ == 0 || text_ended_) {
    speaking_ = true;
    left_ = runs_.frames;
  }
}

void Turns::pass_frame(bool ends_speech) {
  const bool ends_run = mode_ == Mode::interleaved && !text_ended_ && --left_ == 0;
  left_ = ends_run ? runs_.tokens : left_;
  speaking_ = !ends_run && !ends_speech;
}

}  // namespace kamerton::voice
