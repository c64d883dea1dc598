#include "speech/audio/read_ahead.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace kamerton::speech {
namespace {

constexpr std::size_t most_held = std::size_t{40} * sample_rate;
/// A source is live if it keeps its reader waiting this long for less than `file_pace` samples.
constexpr std::chrono::seconds patience{1};
constexpr std::size_t file_pace = std::size_t{3} * sample_rate;

}  // namespace

ReadAhead::ReadAhead(std::unique_ptr<SampleSource> source, std::shared_ptr<Pipe> pipe)
    : source_(std::move(source)),
      pipe_(std::move(pipe)),
      length_(source_->length()),
      thread_([this] { work(); }) {}

ReadAhead::~ReadAhead() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  pipe_->interrupt();
  thread_.join();
}

void ReadAhead::work() {
  std::vector<float> block(sample_rate);
  for (bool goes_on = true; goes_on; changed_.notify_all()) {
    std::size_t count = 0;
    std::exception_ptr error;
    try {
      count = source_->read(block);
    } catch (...) {
      error = std::current_exception();
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return held_.size() < most_held || stopping_; });
    held_.insert(held_.end(), block.begin(), block.begin() + static_cast<std::ptrdiff_t>(count));
    error_ = error;
    ended_ = count == 0;
    goes_on = !ended_ && !stopping_;
  }
}

bool ReadAhead::wait() {
  std::unique_lock lock(mutex_);
  if (ready()) {
    return true;
  }
  if (waited_ == Clock::duration{} || gained_ >= file_pace) {
    waited_ = {};
    gained_ = 0;
  }
  const Clock::time_point start = Clock::now();
  const bool arrived = changed_.wait_for(lock, patience - waited_, [this] { return ready(); });
  waited_ = arrived ? waited_ + (Clock::now() - start) : Clock::duration{};
  return arrived;
}

std::size_t ReadAhead::read(std::span<float> samples) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return ready(); });
  if (held_.empty() && error_) {
    std::rethrow_exception(error_);
  }
  const auto count = std::min(std::ssize(samples), std::ssize(held_));
  std::copy_n(held_.begin(), count, samples.begin());
  held_.erase(held_.begin(), held_.begin() + count);
  gained_ += count;
  changed_.notify_all();
  return count;
}

}  // namespace kamerton::speech
