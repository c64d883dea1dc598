#include "speech/recording.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "speech/log_mel.h"
#include "speech/silence.h"

namespace kamerton::speech {

Window Recording::cut(std::int64_t begin) {
  if (!read_to(begin + window_samples + 1)) {
    const bool stalled = std::exchange(last_open_end_, end()) == end();
    return {.begin = begin, .end = end(), .ends_clearly = stalled, .open = true};
  }
  if (end() <= begin + window_samples) {
    return {begin, std::max(begin, end()), true, true};
  }
  const Pause pause =
      find_pause(samples({begin, begin + window_samples}), window_samples * 2 / 3, window_samples);
  return {begin, begin + static_cast<std::int64_t>(pause.sample), false, pause.clear};
}

std::span<const float> Recording::samples(const Window& window) const {
  return std::span(held_).subspan(window.begin - first_, window.end - window.begin);
}

void Recording::discard_before(std::int64_t sample) {
  while (first_ < std::min(sample, limit_)) {
    read_to(std::min(sample, first_ + window_samples));
    const std::int64_t count = std::min(sample, end()) - first_;
    held_.erase(held_.begin(), held_.begin() + count);
    first_ += count;
  }
}

std::optional<std::int64_t> Recording::length() const {
  if (ended()) {
    return limit_;
  }
  const std::optional<std::int64_t> stated = source_.length();
  return stated ? std::optional(std::clamp(*stated, end(), limit_)) : std::nullopt;
}

bool Recording::read_to(std::int64_t sample) {
  // Far beyond full scale, and still clear of overflowing a power.
  constexpr float loudest = 1e9F;
  std::size_t filled = held_.size();
  held_.resize(std::max(end(), std::min(sample, limit_)) - first_);
  while (filled < held_.size()) {
    if (!source_.wait()) {
      held_.resize(filled);
      return false;
    }
    const std::span<float> room = std::span(held_).subspan(filled);
    const std::size_t count = source_.read(room);
    std::ranges::replace_if(
        room.first(count), [](float value) { return !(std::abs(value) < loudest); }, 0.0F);
    filled += count;
    if (count == 0) {
      held_.resize(filled);
      limit_ = end();
    }
  }
  return true;
}

}  // namespace kamerton::speech
