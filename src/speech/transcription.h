#pragma once

#include <span>

#include "models/whisper.h"
#include "speech/batcher.h"
#include "speech/lexicon.h"
#include "speech/log_mel.h"
#include "speech/transcriber.h"

namespace kamerton::speech {

/// The loaded parts that a transcription works with.
struct LoadedParts {
  const WhisperModel& model;
  const Lexicon& lexicon;
  Batcher& batcher;
  int threads;  ///< For the work that is left to the host.
  // These are its alone.
  LogMel& log_mel;
  std::span<const SequenceId> windows;  ///< To encode windows into.
};

/// The options have been checked.
Transcript transcribe(const LoadedParts& parts, SampleSource& source,
                      const TranscribeOptions& options, const TranscribeCallbacks& callbacks);

}  // namespace kamerton::speech
