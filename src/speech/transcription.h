#pragma once

#include "speech/lexicon.h"
#include "speech/log_mel.h"
#include "speech/runner.h"
#include "speech/transcriber.h"

namespace kamerton::speech {

/// The loaded parts that a transcription works with.
struct Instruments {
  const Lexicon& lexicon;
  LogMel& log_mel;
  Runner& runner;
  int windows;  ///< The runner's slots.
};

/// The options have been checked.
Transcript transcribe(const Instruments& instruments, SampleSource& source,
                      const TranscribeOptions& options, const TranscribeCallbacks& callbacks);

}  // namespace kamerton::speech
