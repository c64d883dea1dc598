#pragma once

#include <optional>
#include <span>
#include <vector>

#include "speech/lexicon.h"
#include "speech/recording.h"
#include "speech/search.h"
#include "speech/transcript.h"

namespace kamerton::speech {

/// A search's result, with the measures that say whether to trust it.
struct Reading {
  Reading(const Lexicon& lexicon, const TranscribeOptions& options, Hypothesis best,
          float no_speech_probability, float search_temperature);

  [[nodiscard]] bool needs_fallback() const { return !silent && (loops || unlikely); }
  [[nodiscard]] bool better_than(const Reading& other) const;

  Hypothesis text;
  float temperature;
  float no_speech;
  float compression_ratio = 0;
  bool unlikely;
  bool silent = false;  ///< The model hears no speech, and has no confident words either.
  bool loops = false;
  /// It has a few words, beyond remarks such as "[Music]" and the notes that mark lyrics.
  bool spoken = false;
  /// Empty, or as Aligner::times gives them.
  std::vector<std::int64_t> times;
};

/// What a reading settles of its window.
struct Harvest {
  std::vector<TranscriptSegment> segments;
  std::vector<Token> tokens;  ///< Of those segments, with their timestamps.
  std::int64_t resume = 0;    ///< The first sample that is still to be transcribed.
};

/// A reading with no timestamps as one segment, unless it is blank.
std::optional<TranscriptSegment> whole_segment(const Lexicon& lexicon, const Reading& reading,
                                               const Window& window);

/// Cuts a reading into segments. If `may_resume`, the last is left for the next window where the
/// window's end may have cut it short. The harvest always advances.
Harvest harvest(const Lexicon& lexicon, const Reading& reading, const Window& window,
                std::span<const float> samples, bool may_resume);

}  // namespace kamerton::speech
