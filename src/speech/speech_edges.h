#pragma once

#include <span>

#include "speech/recording.h"
#include "speech/transcript.h"

namespace kamerton::speech {

/// Moves the times of a window's segments, which are in order, to where their sound starts and
/// ends. The model's timestamps run from one segment to the next whatever pause lies between, and
/// its alignment gives each pause to a word. No time leaves the window.
void fit_to_speech(std::span<TranscriptSegment> segments, const Window& window,
                   std::span<const float> samples);

}  // namespace kamerton::speech
