#include "service/voice/requests.h"

#include <algorithm>
#include <array>
#include <utility>

#include "formats/diagnosis.h"

namespace kamerton {
namespace {

struct NamedVoice {
  std::string_view name;
  std::string_view prompt;
};

constexpr auto named_voices = std::to_array<NamedVoice>({
    {"us_male", "Perform TTS. Use the US male voice."},
    {"us_female", "Perform TTS. Use the US female voice."},
    {"uk_male", "Perform TTS. Use the UK male voice."},
    {"uk_female", "Perform TTS. Use the UK female voice."},
    {"japanese", "Perform TTS in japanese."},
});

}  // namespace

std::string_view reading_prompt(std::string_view voice) {
  const auto* found = std::ranges::find(named_voices, voice, &NamedVoice::name);
  if (found == named_voices.end()) {
    std::string names;
    for (const NamedVoice& known : named_voices) {
      names.append(names.empty() ? "" : ", ").append(known.name);
    }
    throw ArgumentError("there is no voice {}; choose one of: {}", quote(voice), names);
  }
  return found->prompt;
}

Conversation ask_for_reading(std::string system_prompt, std::string text) {
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) {
    throw ArgumentError("there is no text to read; give some");
  }
  return {.messages = {{.role = Role::system, .content = std::move(system_prompt)},
                       {.role = Role::user, .content = std::move(text)}}};
}

voice::Mode ask_for_speech(Conversation& conversation) {
  constexpr std::string_view in_turns = "Respond with interleaved text and audio.";
  std::vector<ChatMessage>& messages = conversation.messages;
  if (messages.empty() || messages.front().role != Role::system) {
    messages.insert(messages.begin(), {.role = Role::system});
  }
  std::string& system = messages.front().content;
  const bool has_task = system.starts_with("Perform TTS") || system.starts_with("Perform ASR");
  if (!has_task && system.find(in_turns) == std::string::npos) {
    system.append(system.empty() ? "" : "\n").append(in_turns);
  }
  return has_task ? voice::Mode::sequential : voice::Mode::interleaved;
}

}  // namespace kamerton
