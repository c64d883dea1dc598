#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "speech/audio/input.h"
#include "speech/sample_source.h"

namespace kamerton::speech {

/// Decodes a pipe on a thread of its own. So a recorder never waits for the model, and `wait` can
/// tell sound that arrives live from a file that is piped.
class ReadAhead final : public SampleSource {
 public:
  /// The source must wait for nothing but `pipe`.
  ReadAhead(std::unique_ptr<SampleSource> source, std::shared_ptr<Pipe> pipe);
  ~ReadAhead() override;

  bool wait() override;
  /// Throws what the source threw, after the samples that came before.
  std::size_t read(std::span<float> samples) override;
  [[nodiscard]] std::optional<std::int64_t> length() const override { return length_; }

 private:
  using Clock = std::chrono::steady_clock;

  void work();
  [[nodiscard]] bool ready() const { return !held_.empty() || ended_; }

  std::unique_ptr<SampleSource> source_;
  std::shared_ptr<Pipe> pipe_;
  std::optional<std::int64_t> length_;
  // The pace since the reader first had to wait.
  Clock::duration waited_{};
  std::size_t gained_ = 0;

  std::mutex mutex_;  ///< Guards the rest.
  std::condition_variable changed_;
  std::deque<float> held_;
  bool ended_ = false;
  bool stopping_ = false;
  std::exception_ptr error_;
  std::thread thread_;
};

}  // namespace kamerton::speech
