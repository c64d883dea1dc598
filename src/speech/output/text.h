#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "speech/transcript.h"

/// Transcripts in the text formats, laid out as whisper-cli's are. Whatever a segment spells, it
/// stays the text of one line, cue or cell.
namespace kamerton::speech {

/// "01:02:03.040".
std::string format_time(std::int64_t milliseconds, char separator = '.');

/// `text` with a space for each control character.
std::string one_line(std::string_view text);

/// The segments run together, with no space at either end.
std::string format_paragraph(const Transcript& transcript);
std::string format_txt(const Transcript& transcript);
std::string format_srt(const Transcript& transcript, int first_number = 1);
std::string format_vtt(const Transcript& transcript);
std::string format_lrc(const Transcript& transcript);
std::string format_csv(const Transcript& transcript);

}  // namespace kamerton::speech
