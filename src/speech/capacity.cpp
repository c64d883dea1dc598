#include "speech/capacity.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::speech {
namespace {

constexpr int audio_context = WhisperModel::audio_context;

}  // namespace

EngineOptions with_whole_windows(EngineOptions options) {
  if (options.step_rows > 0 || options.batch_rows > 0) {
    log::info("-b and -ub change nothing: a speech model takes a whole window in each step");
  }
  options.step_rows = options.batch_rows = audio_context;
  return options;
}

Capacity capacity_for(const WhisperModel& model, SpeechCapacity capacity) {
  const auto [decoders, windows, recordings] = capacity;
  if (decoders < 1 || decoders > max_candidates || windows < 1 ||
      windows > audio_context / decoders) {
    throw ArgumentError(
        "cannot hold {} windows of {} decoders each; use 1 to {} decoders, and up to {} in all",
        windows, decoders, max_candidates, audio_context);
  }
  const int text_pages = divide_up(model.text_context, page_tokens);
  return {.context = audio_context,
          .sequences = windows * (1 + decoders),
          .pages = windows * (divide_up(audio_context, page_tokens) + decoders * text_pages),
          // A step has a row for every decoder.
          .most_multiples = std::min(recordings, audio_context / (windows * decoders)),
          .context_flags = ""};
}

}  // namespace kamerton::speech
