#pragma once

#include <string>
#include <string_view>

#include "speech/transcriber.h"

namespace kamerton::speech {

/// What a transcript was made with.
struct TranscriptOrigin {
  std::string_view model_path;
  const SpeechModelInfo& model;
  const TranscribeOptions& options;
};

/// whisper-cli's JSON file. `with_tokens` lists each segment's tokens, which must have times,
/// joining those that share a letter.
std::string format_json(const Transcript& transcript, const TranscriptOrigin& origin,
                        bool with_tokens = false);

}  // namespace kamerton::speech
