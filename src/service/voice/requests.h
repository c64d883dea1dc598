#pragma once

#include <string>
#include <string_view>

#include "service/request.h"

/// LFM2.5-Audio's system prompts, which choose how it speaks.
namespace kamerton {

inline constexpr std::string_view default_voice = "us_male";

/// The system prompt for reading in a voice. Throws ArgumentError, which lists the names.
std::string_view reading_prompt(std::string_view voice);

/// For Mode::reading. Throws ArgumentError if it is empty.
Conversation ask_for_reading(std::string system_prompt, std::string text);

/// The mode in which the system prompt has the model answer aloud. One that chooses none, or none
/// at all, gains the sentence that asks for text and speech in turns.
voice::Mode ask_for_speech(Conversation& conversation);

}  // namespace kamerton
