#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "base/token.h"

namespace kamerton::speech {

class Silero;

/// Has a voice activity detector choose what the model hears. The remarks name whisper-cli's flags.
struct VadOptions {
  static constexpr float most_overlap_seconds = 30;

  bool enabled = false;                 ///< (--vad)
  std::shared_ptr<const Silero> model;  ///< (-vm)
  float threshold = 0.5F;               ///< The probability at which speech starts (-vt).
  int min_speech_ms = 250;              ///< Speech that is no longer is dropped (-vspd).
  int min_silence_ms = 100;             ///< A shorter silence does not end speech (-vsd).
  /// Longer segments are cut between words (-vmsd).
  float max_speech_seconds = std::numeric_limits<float>::max();
  int pad_ms = 30;               ///< Kept on either side of speech (-vp).
  float overlap_seconds = 0.1F;  ///< Kept after that (-vo).
};

/// The remarks name whisper-cli's flags.
struct TranscribeOptions {
  std::string language = "auto";  ///< A code, an English name, or "auto" (-l).
  bool detect_only = false;       ///< Stop once the language is known (-dl).
  bool translate = false;         ///< Into English (-tr).
  std::string prompt;             ///< Text that the recording is taken to continue (--prompt).
  bool carry_prompt = false;      ///< It precedes every window (--carry-initial-prompt).
  /// The most tokens of earlier text that a window sees (-mc); negative means as many as fit.
  int max_context = -1;
  std::int64_t offset_ms = 0;    ///< Audio to skip (-ot). Times still count from the start.
  std::int64_t duration_ms = 0;  ///< Audio to take after that (-d); 0 means all.
  /// The model predicts no timestamps in a recording of one window, which is then one segment
  /// (-nt).
  bool no_timestamps = false;
  bool suppress_non_speech = false;  ///< Forbid brackets, notes and the like (-sns).
  /// Forbid the tokens whose whole text this regular expression matches (--suppress-regex).
  std::string suppress_pattern;

  bool word_times = false;       ///< Segments have words, and tokens have times.
  std::string alignment_preset;  ///< Whose heads give those; empty for the model's own (-dtw).
  int max_length = 0;            ///< Of a segment, in code points; 0 means any (-ml).
  bool split_on_word = false;    ///< That limit cuts between words, not tokens (-sow).
  VadOptions vad;

  int beam_size = 5;      ///< At temperature 0; 1 or less is greedy (-bs).
  int best_of = 5;        ///< Samples drawn at a higher temperature (-bo).
  float temperature = 0;  ///< (-tp)
  /// A window that fails a threshold is tried again this much hotter, up to 1 (-tpi). 0 means never
  /// (-nf).
  float temperature_step = 0.2F;
  float entropy_threshold = 2.4F;    ///< Of the last 32 tokens; less means a loop (-et).
  float logprob_threshold = -1;      ///< Of the mean token (-lpt).
  float no_speech_threshold = 0.6F;  ///< (-nth)
  std::uint32_t seed = 0;
};

struct TranscriptToken {
  Token id = 0;
  std::string text;  ///< Bytes, which may be part of a character.
  float probability = 0;
  // These are set if its segment has words.
  std::int64_t start_ms = 0;
  std::int64_t end_ms = 0;
};

struct TranscriptWord {
  std::int64_t start_ms = 0;
  std::int64_t end_ms = 0;
  std::string text;        ///< Valid UTF-8, with its punctuation and any space before it.
  float probability = 0;   ///< The mean of its tokens'.
  std::size_t tokens = 0;  ///< How many of its segment's it takes.
};

struct TranscriptSegment {
  std::int64_t start_ms = 0;
  std::int64_t end_ms = 0;
  std::string text;                     ///< Valid UTF-8, usually with a space first.
  std::vector<TranscriptToken> tokens;  ///< Of the text alone.
  /// They make up the text. There may be none unless TranscribeOptions::word_times is set.
  std::vector<TranscriptWord> words;

  // Of the window that it came from.
  std::string language;        ///< The code of the one that it was decoded in.
  std::int64_t window_ms = 0;  ///< Where that starts.
  float temperature = 0;
  float average_logprob = 0;
  float no_speech_probability = 0;
  float compression_ratio = 0;
};

struct TranscribeTimings {
  double features_seconds = 0;
  double encode_seconds = 0;
  double decode_seconds = 0;
  double align_seconds = 0;
  int windows = 0;
  int fallbacks = 0;
};

struct Transcript {
  std::string language;            ///< A code, such as "en".
  float language_probability = 1;  ///< 1 unless it was detected.
  std::int64_t duration_ms = 0;    ///< Of the audio that was read.
  bool cancelled = false;
  std::vector<TranscriptSegment> segments;
  /// Set if the whole recording gave no segment: "it holds only silence or steady noise".
  std::string why_empty;
  TranscribeTimings timings;
};

}  // namespace kamerton::speech
