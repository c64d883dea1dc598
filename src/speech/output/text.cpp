#include "speech/output/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <utility>

namespace kamerton::speech {
namespace {

using Replacement = std::pair<char, std::string_view>;

std::string escape(std::string_view text, std::initializer_list<Replacement> replacements) {
  std::string escaped;
  for (const char letter : one_line(text)) {
    const auto* found = std::ranges::find(replacements, letter, &Replacement::first);
    escaped += found != replacements.end() ? found->second : std::string_view(&letter, 1);
  }
  return escaped;
}

std::string trim(std::string text) {
  text.erase(0, text.find_first_not_of(' '));
  text.erase(text.find_last_not_of(' ') + 1);
  return text;
}

}  // namespace

std::string format_time(std::int64_t milliseconds, char separator) {
  const std::int64_t seconds = milliseconds / 1000;
  return fmt::format("{:02}:{:02}:{:02}{}{:03}", seconds / 3600, seconds / 60 % 60, seconds % 60,
                     separator, milliseconds % 1000);
}

std::string one_line(std::string_view text) {
  std::string line(text);
  std::ranges::replace_if(
      line, [](unsigned char letter) { return letter < ' ' || letter == 0x7F; }, ' ');
  return line;
}

std::string format_paragraph(const Transcript& transcript) {
  std::string text;
  for (const TranscriptSegment& segment : transcript.segments) {
    text += one_line(segment.text);
  }
  return trim(text);
}

std::string format_txt(const Transcript& transcript) {
  std::string text;
  for (const TranscriptSegment& segment : transcript.segments) {
    text += trim(one_line(segment.text)) + '\n';
  }
  return text;
}

std::string format_srt(const Transcript& transcript, int first_number) {
  std::string text;
  int number = first_number;
  for (const TranscriptSegment& segment : transcript.segments) {
    // SubRip has no escapes, and players take a line with an arrow for the times of a new cue.
    std::string line = one_line(segment.text);
    for (std::size_t arrow = 0; (arrow = line.find("-->", arrow)) != std::string::npos;) {
      line.insert(arrow + 2, 1, ' ');
    }
    text += fmt::format("{}\n{} --> {}\n{}\n\n", number++, format_time(segment.start_ms, ','),
                        format_time(segment.end_ms, ','), line);
  }
  return text;
}

std::string format_vtt(const Transcript& transcript) {
  std::string text = "WEBVTT\n\n";
  for (const TranscriptSegment& segment : transcript.segments) {
    text +=
        fmt::format("{} --> {}\n{}\n\n", format_time(segment.start_ms), format_time(segment.end_ms),
                    escape(segment.text, {{'&', "&amp;"}, {'<', "&lt;"}, {'>', "&gt;"}}));
  }
  return text;
}

std::string format_lrc(const Transcript& transcript) {
  std::string text = "[by:kamerton]\n";
  for (const TranscriptSegment& segment : transcript.segments) {
    const std::int64_t hundredths = segment.start_ms / 10;
    // A bracket straight after the time would be read as another tag.
    text += fmt::format("[{:02}:{:02}.{:02}]{}{}\n", hundredths / 6000, hundredths / 100 % 60,
                        hundredths % 100, segment.text.starts_with('[') ? " " : "",
                        one_line(segment.text));
  }
  return text;
}

std::string format_csv(const Transcript& transcript) {
  std::string text = "start,end,text\n";
  for (const TranscriptSegment& segment : transcript.segments) {
    // A spreadsheet would take a cell that starts with one of these for a formula.
    const bool is_formula = segment.text.find_first_of("=+-@") == 0;
    text += fmt::format("{},{},\"{}{}\"\n", segment.start_ms, segment.end_ms, is_formula ? " " : "",
                        escape(segment.text, {{'"', "\"\""}}));
  }
  return text;
}

}  // namespace kamerton::speech
