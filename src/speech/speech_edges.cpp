#include "speech/speech_edges.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "speech/silence.h"
#include "speech/words/words.h"

namespace kamerton::speech {
namespace {

/// A timestamp this near the edge of a sound is taken to mean that edge.
constexpr std::int64_t timestamp_error_ms = 600;
/// The same for a word's time.
constexpr std::int64_t alignment_error_ms = 200;
/// A word keeps a shorter pause. Its end is often too faint to tell from one.
constexpr std::int64_t least_pause_ms = 400;
constexpr std::int64_t short_word_ms = 100;

struct Interval {
  std::int64_t start_ms = 0;
  std::int64_t end_ms = 0;
};

class Sounds {
 public:
  Sounds(const Window& window, std::span<const float> samples) {
    for (const auto [begin, end] : find_sounds(samples)) {
      sounds_.push_back(
          {milliseconds_in(window.begin + begin), milliseconds_in(window.begin + end)});
    }
  }

  /// From the first sound that an interval holds to the last, if it holds any. Its ends may be
  /// wrong by `error_ms`.
  [[nodiscard]] std::optional<Interval> within(Interval interval, std::int64_t error_ms) const {
    const std::int64_t start = snap(interval.start_ms, error_ms);
    const std::int64_t end = snap(interval.end_ms, error_ms);
    const auto first = std::ranges::upper_bound(sounds_, start, {}, &Interval::end_ms);
    const auto after = std::ranges::lower_bound(sounds_, end, {}, &Interval::start_ms);
    if (start >= end || first >= after) {
      return std::nullopt;
    }
    return Interval{std::max(start, first->start_ms), std::min(end, std::prev(after)->end_ms)};
  }

 private:
  /// Moves a time that lies just inside a sound to that sound's nearer edge.
  [[nodiscard]] std::int64_t snap(std::int64_t time, std::int64_t error_ms) const {
    const auto sound = std::ranges::upper_bound(sounds_, time, {}, &Interval::end_ms);
    if (sound == sounds_.end() || time <= sound->start_ms) {
      return time;
    }
    const std::int64_t edge =
        time - sound->start_ms < sound->end_ms - time ? sound->start_ms : sound->end_ms;
    return std::abs(edge - time) <= error_ms ? edge : time;
  }

  std::vector<Interval> sounds_;
};

void fit_words(const Sounds& sounds, std::span<TranscriptWord> words) {
  TranscriptWord* soundless = nullptr;  // The word before.
  for (TranscriptWord& word : words) {
    const auto sound = sounds.within({word.start_ms, word.end_ms}, alignment_error_ms);
    if (!sound) {
      soundless = &word;
      continue;
    }
    if (sound->start_ms - word.start_ms > least_pause_ms) {
      word.start_ms = sound->start_ms;
    }
    if (word.end_ms - sound->end_ms > least_pause_ms) {
      word.end_ms = sound->end_ms;
    }
    // A short word that opens a sentence is often aligned with the pause before it.
    if (soundless != nullptr && word.start_ms - soundless->start_ms > least_pause_ms &&
        soundless->text.ends_with(without_punctuation(soundless->text))) {
      soundless->start_ms = word.start_ms - short_word_ms;
      soundless->end_ms = word.start_ms;
    }
    soundless = nullptr;
  }
}

}  // namespace

void fit_to_speech(std::span<TranscriptSegment> segments, const Window& window,
                   std::span<const float> samples) {
  const Sounds sounds(window, samples);
  for (std::int64_t earliest = 0; TranscriptSegment & segment : segments) {
    if (!segment.words.empty()) {
      fit_words(sounds, segment.words);
      follow_words(segment);
      continue;
    }
    const Interval given{segment.start_ms, segment.end_ms};
    const Interval fitted = sounds.within(given, timestamp_error_ms).value_or(given);
    segment.start_ms = std::max(earliest, fitted.start_ms);
    earliest = segment.end_ms = std::max(segment.start_ms, fitted.end_ms);
  }
}

}  // namespace kamerton::speech
