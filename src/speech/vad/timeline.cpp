#include "speech/vad/timeline.h"

#include <algorithm>

#include "speech/recording.h"
#include "speech/words/words.h"

namespace kamerton::speech {
namespace {

std::int64_t place_in(const Timeline::Part& part, std::int64_t position) {
  return std::clamp(part.begin + position - part.heard_at, part.begin, part.end);
}

}  // namespace

void Timeline::keep(std::int64_t begin, std::int64_t end) {
  if (!parts_.empty() && begin <= parts_.back().end + gap) {
    parts_.back().end = std::max(parts_.back().end, end);
  } else {
    parts_.push_back({begin, end, parts_.empty() ? 0 : parts_.back().heard_end() + gap});
  }
}

const Timeline::Part& Timeline::part_at(std::int64_t position) const {
  return *std::prev(std::ranges::upper_bound(parts_, position, {}, &Part::heard_at));
}

std::int64_t Timeline::in_recording(std::int64_t position) const {
  return place_in(part_at(position), position);
}

void Timeline::restore_times(TranscriptSegment& segment) const {
  std::span<TranscriptToken> rest = segment.tokens;
  for (TranscriptWord& word : segment.words) {
    const std::int64_t start = samples_in(word.start_ms);
    const std::int64_t end = samples_in(word.end_ms);
    const Part& part = *std::ranges::max_element(
        &part_at(start), &part_at(end + gap) + 1, {}, [&](const Part& own) {
          return std::min(end, own.heard_end()) - std::max(start, own.heard_at);
        });
    const auto restore = [&](auto& timed) {
      timed.start_ms = milliseconds_in(place_in(part, samples_in(timed.start_ms)));
      timed.end_ms = milliseconds_in(place_in(part, samples_in(timed.end_ms)));
    };
    restore(word);
    std::ranges::for_each(rest.first(word.tokens), restore);
    rest = rest.subspan(word.tokens);
  }
  segment.window_ms = milliseconds_in(in_recording(samples_in(segment.window_ms)));
  follow_words(segment);
}

}  // namespace kamerton::speech
