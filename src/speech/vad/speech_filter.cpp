#include "speech/vad/speech_filter.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kamerton::speech {
namespace {

constexpr std::int64_t chunk_length = Silero::chunk_samples;
constexpr std::int64_t scan_length = 288 * chunk_length;
/// Speech goes on until its probability is this far under the threshold.
constexpr float hysteresis = 0.15F;
constexpr float lowest_threshold = 0.01F;

}  // namespace

SpeechFilter::SpeechFilter(Recording& recording, std::int64_t first, const VadOptions& options,
                           int threads, std::function<bool()> cancelled)
    : recording_(recording),
      first_(first),
      options_(options),
      threads_(threads),
      cancelled_(std::move(cancelled)),
      scanned_(first) {}

std::int64_t SpeechFilter::available() const {
  if (timeline_.parts().empty()) {
    return 0;
  }
  const Timeline::Part& last = timeline_.parts().back();
  return last.heard_at + std::min(last.end, recording_.end()) - last.begin;
}

bool SpeechFilter::wait() {
  while (given_ == available() && !ended_) {
    if (std::exchange(caught_up_, false)) {
      return false;
    }
    scan();
  }
  return true;
}

std::size_t SpeechFilter::read(std::span<float> samples) {
  while (!wait()) {
  }
  if (given_ == available()) {
    return 0;
  }
  const Timeline::Part& part = timeline_.part_at(given_);
  const bool in_gap = given_ >= part.heard_end();
  const std::int64_t end = part.heard_end() + (in_gap ? Timeline::gap : 0);
  const std::int64_t count = std::min(std::min(end, available()) - given_, std::ssize(samples));
  if (in_gap) {
    std::ranges::fill(samples.first(count), 0.0F);
  } else {
    const std::int64_t begin = timeline_.in_recording(given_);
    std::ranges::copy(recording_.samples({begin, begin + count}), samples.begin());
  }
  given_ += count;
  return count;
}

void SpeechFilter::scan() {
  // All that has been kept has been given. Speech that is under way may yet keep what follows that.
  const std::int64_t kept_to = timeline_.parts().empty() ? first_ : timeline_.parts().back().end;
  const std::int64_t undecided = std::clamp(kept_to, speech_since_.value_or(scanned_), scanned_);
  recording_.discard_before(
      std::max(first_, undecided - samples_in(options_.pad_ms) - Timeline::gap));
  caught_up_ = !recording_.read_to(scanned_ + scan_length);
  ended_ = recording_.ended() || (cancelled_ && cancelled_());
  const std::int64_t fresh = std::max<std::int64_t>(recording_.end() - scanned_, 0);
  if (const std::int64_t count = ended_ ? fresh : fresh - fresh % chunk_length; count > 0) {
    const std::span<const float> samples = recording_.samples({scanned_, scanned_ + count});
    for (const float probability : options_.model->listen(samples, state_, threads_)) {
      take_chunk(probability);
    }
  }
  if (ended_) {
    keep_speech_to(recording_.end());
  }
}

void SpeechFilter::take_chunk(float probability) {
  const std::int64_t start = std::exchange(scanned_, scanned_ + chunk_length);
  const bool silent = probability < std::max(options_.threshold - hysteresis, lowest_threshold);
  if (probability >= options_.threshold) {
    speech_since_ = speech_since_.value_or(start);
    silence_since_.reset();
  } else if (silent && speech_since_) {
    silence_since_ = silence_since_.value_or(start);
  }
  keep_speech_to(silence_since_.value_or(std::min(scanned_, recording_.end())));
  if (silent && silence_since_ && start - *silence_since_ >= samples_in(options_.min_silence_ms)) {
    speech_since_.reset();
    silence_since_.reset();
  }
}

void SpeechFilter::keep_speech_to(std::int64_t end) {
  if (speech_since_ && end - *speech_since_ > samples_in(options_.min_speech_ms)) {
    const std::int64_t pad = samples_in(options_.pad_ms);
    timeline_.keep(std::max(first_, *speech_since_ - pad),
                   end + pad + std::llround(options_.overlap_seconds * sample_rate));
  }
}

}  // namespace kamerton::speech
