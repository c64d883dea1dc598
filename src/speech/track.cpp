#include "speech/track.h"

#include <limits>

namespace kamerton::speech {
namespace {

constexpr std::int64_t endless = std::numeric_limits<std::int64_t>::max();

}  // namespace

Track::Track(SampleSource& source, const TranscribeOptions& options, int threads,
             const std::function<bool()>& cancelled)
    : offset_(samples_in(options.offset_ms)),
      whole_(source,
             options.duration_ms > 0 ? offset_ + samples_in(options.duration_ms) : endless) {
  if (options.vad.enabled) {
    speech_.emplace(filter_.emplace(whole_, offset_, options.vad, threads, cancelled), endless);
  }
}

void Track::restore_times(TranscriptSegment& segment) const {
  if (filter_) {
    filter_->timeline().restore_times(segment);
  }
}

std::int64_t Track::progress_ms(std::int64_t heard_to) const {
  if (filter_ && speech_) {
    const bool done = speech_->ended() && heard_to == speech_->end();
    heard_to = done ? whole_.end() : filter_->timeline().in_recording(heard_to);
  }
  return milliseconds_in(heard_to - offset_);
}

std::optional<std::int64_t> Track::total_ms() const {
  const std::optional<std::int64_t> length = whole_.length();
  return length ? std::optional(milliseconds_in(*length - offset_)) : std::nullopt;
}

}  // namespace kamerton::speech
