#pragma once

#include "server/call.h"

namespace kamerton::server {

/// `audio_temperature` and `audio_top_k`. Throws ArgumentError, naming the field.
SpeechOptions read_speech_options(const Field& body);

/// The system prompt for reading in the voice that a field names, or else in the usual one.
std::string read_voice(const Field& voice);

}  // namespace kamerton::server
