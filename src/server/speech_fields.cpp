#include "server/speech_fields.h"

#include "service/voice/requests.h"

namespace kamerton::server {

SpeechOptions read_speech_options(const Field& body) {
  SpeechOptions options;
  if (const Field temperature = body["audio_temperature"]) {
    options.temperature = temperature.number(0);
  }
  if (const Field top_k = body["audio_top_k"]) {
    options.top_k = top_k.count(0);
  }
  return options;
}

std::string read_voice(const Field& voice) {
  return std::string(reading_prompt(voice.text_or(default_voice)));
}

}  // namespace kamerton::server
