#pragma once

#include <functional>
#include <optional>

#include "speech/recording.h"
#include "speech/vad/silero.h"
#include "speech/vad/timeline.h"

namespace kamerton::speech {

/// The speech of a recording, as a voice activity detector finds it. It reads only a few seconds
/// ahead, and so follows a live source too.
class SpeechFilter final : public SampleSource {
 public:
  /// It starts at the sample `first`, and ends early once `cancelled`, which may be empty, is true.
  /// The recording and the options must outlive it.
  SpeechFilter(Recording& recording, std::int64_t first, const VadOptions& options, int threads,
               std::function<bool()> cancelled);

  bool wait() override;
  std::size_t read(std::span<float> samples) override;

  /// It covers all that has been read.
  [[nodiscard]] const Timeline& timeline() const { return timeline_; }

 private:
  /// How far the samples that can be given reach, on the timeline.
  [[nodiscard]] std::int64_t available() const;
  /// Judges some more of the recording.
  void scan();
  void take_chunk(float probability);
  void keep_speech_to(std::int64_t end);

  Recording& recording_;
  std::int64_t first_;
  const VadOptions& options_;
  int threads_;
  std::function<bool()> cancelled_;
  Silero::State state_;
  Timeline timeline_;
  std::int64_t given_ = 0;  ///< On the timeline. The others count the recording's samples.
  std::int64_t scanned_;
  std::optional<std::int64_t> speech_since_;
  std::optional<std::int64_t> silence_since_;  ///< Within that speech, which it may yet end.
  bool caught_up_ = false;                     ///< With a live source.
  bool ended_ = false;
};

}  // namespace kamerton::speech
