#pragma once

#include <functional>
#include <optional>

#include "speech/recording.h"
#include "speech/transcript.h"
#include "speech/vad/speech_filter.h"

namespace kamerton::speech {

/// What the model hears of a source: the part that the options name, or only the speech in that.
class Track {
 public:
  /// The source and the options must outlive it. `cancelled` may be empty.
  Track(SampleSource& source, const TranscribeOptions& options, int threads,
        const std::function<bool()>& cancelled);

  [[nodiscard]] Recording& heard() { return speech_ ? *speech_ : whole_; }
  /// The first sample of that to transcribe.
  [[nodiscard]] std::int64_t first() const { return speech_ ? 0 : offset_; }

  /// Gives a segment of what was heard the source's times. With a detector, it must have words.
  void restore_times(TranscriptSegment& segment) const;
  /// Of the source, as far as it has been read.
  [[nodiscard]] std::int64_t duration_ms() const { return milliseconds_in(whole_.end()); }
  // These count from the offset.
  [[nodiscard]] std::int64_t progress_ms(std::int64_t heard_to) const;
  [[nodiscard]] std::optional<std::int64_t> total_ms() const;

 private:
  std::int64_t offset_;
  Recording whole_;
  std::optional<SpeechFilter> filter_;
  std::optional<Recording> speech_;
};

}  // namespace kamerton::speech
