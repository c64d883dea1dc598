#pragma once

#include "engine/placement.h"
#include "models/whisper.h"
#include "speech/transcriber.h"

/// What `place` needs for a speech model.
namespace kamerton::speech {

EngineOptions with_whole_windows(EngineOptions options);

/// Room for one recording, and for the others as its multiples. Each of a recording's windows is a
/// sequence, as is each decoder that listens to it. Throws ArgumentError for a capacity that no
/// step can hold.
Capacity capacity_for(const WhisperModel& model, SpeechCapacity capacity);

}  // namespace kamerton::speech
