#pragma once

#include <string_view>
#include <vector>

#include "models/whisper.h"

namespace kamerton::speech {

/// The names of OpenAI's models, as whisper.cpp's -dtw spells them: "base.en", "large.v3".
std::vector<std::string_view> alignment_presets();

/// The heads that OpenAI published for a preset. With no preset they are the file's, or else those
/// of the published model of the same shape, or else all in the later half of the decoder. Throws
/// ArgumentError for a preset that is for another shape.
std::vector<AlignmentHead> choose_alignment_heads(const WhisperModel& model,
                                                  std::string_view preset);

}  // namespace kamerton::speech
