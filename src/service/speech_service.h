#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "speech/audio/input.h"
#include "speech/transcriber.h"

namespace kamerton {

/// A recording to transcribe. Its functions are called on one of the service's threads, but
/// `cancelled` on any. Unless it is cancelled, it ends with `on_done` or `on_error`.
struct SpeechRequest {
  speech::AudioInput audio;
  speech::TranscribeOptions options;
  std::function<bool()> cancelled;
  std::function<void(const speech::TranscriptSegment&)> on_segment;  ///< May be empty.
  std::function<void(const speech::Transcript&)> on_done;
  /// Gets an ArgumentError for audio that cannot be read to its end. It must not throw.
  std::function<void(std::exception_ptr)> on_error;
};

struct SpeechCounters {
  std::int64_t requests = 0;  ///< Finished, for any reason.
  std::int64_t cancelled = 0;
  std::int64_t failed = 0;
  double audio_seconds = 0;
  double busy_seconds = 0;
  int unfinished = 0;
};

/// Starts recordings in the order that they come, each on one of its threads, and as many at once
/// as the transcriber has room for. Any thread may use it.
class SpeechService {
 public:
  /// Takes the transcriber, which must outlive it, for itself.
  SpeechService(speech::Transcriber& transcriber, int max_queued);
  SpeechService(const SpeechService&) = delete;
  SpeechService& operator=(const SpeechService&) = delete;
  /// Drops unfinished requests.
  ~SpeechService();

  /// Throws ArgumentError for options that the model cannot honour, and BusyError.
  void submit(SpeechRequest request);

  [[nodiscard]] const speech::SpeechModelInfo& model() const { return transcriber_.info(); }
  [[nodiscard]] SpeechCounters counters() const;

 private:
  void work();
  void run(SpeechRequest request);
  speech::Transcript transcribe(SpeechRequest& request);

  speech::Transcriber& transcriber_;
  int max_queued_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<SpeechRequest> queue_;
  SpeechCounters counters_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;  ///< Started as they are needed.
};

}  // namespace kamerton
