#include "service/speech_service.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "service/request.h"
#include "speech/audio/reader.h"

namespace kamerton {

SpeechService::SpeechService(speech::Transcriber& transcriber, int max_queued)
    : transcriber_(transcriber), max_queued_(max_queued) {
  speech::load_audio_module();
}

SpeechService::~SpeechService() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void SpeechService::submit(SpeechRequest request) {
  transcriber_.check(request.options);
  const std::scoped_lock lock(mutex_);
  const auto abandoned = static_cast<int>(
      std::erase_if(queue_, [](const SpeechRequest& waiting) { return waiting.cancelled(); }));
  counters_.requests += abandoned;
  counters_.cancelled += abandoned;
  counters_.unfinished -= abandoned;
  const int at_once = model().recordings;
  if (counters_.unfinished - at_once >= max_queued_) {
    throw BusyError("the queue has its limit of {} recordings; try again, or raise --max-queue",
                    max_queued_);
  }
  if (std::ssize(threads_) < std::min(counters_.unfinished + 1, at_once)) {
    threads_.emplace_back([this] { work(); });
  }
  queue_.push_back(std::move(request));
  ++counters_.unfinished;
  changed_.notify_one();
}

SpeechCounters SpeechService::counters() const {
  const std::scoped_lock lock(mutex_);
  return counters_;
}

void SpeechService::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (stopping_) {
      return;
    }
    SpeechRequest request = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    run(std::move(request));
  }
}

void SpeechService::run(SpeechRequest request) {
  const auto start = std::chrono::steady_clock::now();
  speech::Transcript transcript;
  std::exception_ptr error;
  try {
    transcript = transcribe(request);
  } catch (...) {
    error = std::current_exception();
  }
  const std::chrono::duration<double> busy = std::chrono::steady_clock::now() - start;
  const double audio_seconds = static_cast<double>(transcript.duration_ms) / 1000;
  {
    // Before the answer, so that its client finds its place in the queue free.
    const std::scoped_lock lock(mutex_);
    --counters_.unfinished;
    ++counters_.requests;
    counters_.cancelled += transcript.cancelled ? 1 : 0;
    counters_.failed += error ? 1 : 0;
    counters_.audio_seconds += audio_seconds;
    counters_.busy_seconds += busy.count();
  }
  if (error) {
    request.on_error(error);
  } else if (!transcript.cancelled) {
    log::info("transcribed {:.1f} s of audio in {:.2f} s", audio_seconds, busy.count());
    if (!transcript.why_empty.empty()) {
      log::warning("the transcript is empty: {}", transcript.why_empty);
    }
    try {
      request.on_done(transcript);
    } catch (...) {
      request.on_error(std::current_exception());
    }
  }
}

speech::Transcript SpeechService::transcribe(SpeechRequest& request) {
  const auto cancelled = [&] {
    const std::scoped_lock lock(mutex_);
    return stopping_ || request.cancelled();
  };
  if (cancelled()) {
    return {.cancelled = true};
  }
  try {
    speech::AudioReader reader(std::move(request.audio));
    speech::Transcript transcript = transcriber_.transcribe(
        reader, request.options, {.on_segment = request.on_segment, .cancelled = cancelled});
    reader.check_whole();
    return transcript;
  } catch (const FileError& error) {
    throw ArgumentError("{}", error.what());
  } catch (const Error&) {
    // A pipe from a client breaks as the client leaves.
    if (cancelled()) {
      return {.cancelled = true};
    }
    throw;
  }
}

}  // namespace kamerton
