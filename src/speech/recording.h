#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "speech/sample_source.h"

namespace kamerton::speech {

/// The samples [begin, end) of a recording, which the model can hear at once.
struct Window {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  bool last = false;
  /// It ends in a pause, or with the recording. Otherwise a word may lie across its end.
  bool ends_clearly = false;
  /// It ends with all that a live source has sent so far: clearly, if that has stopped sending.
  bool open = false;

  [[nodiscard]] bool empty() const { return begin == end; }
};

constexpr std::int64_t samples_in(std::int64_t milliseconds) {
  return milliseconds * (sample_rate / 1000);
}

constexpr std::int64_t milliseconds_in(std::int64_t samples) {
  return samples / (sample_rate / 1000);
}

/// The part of a source that is being worked on. It reads ahead as far as it is asked to cut.
class Recording {
 public:
  /// It stops at sample `end`, if the source has more.
  Recording(SampleSource& source, std::int64_t end) : source_(source), limit_(end) {}

  /// The window that starts at `begin`, which is empty at the end. Unless it is the last, it ends
  /// at the best pause in the last third of what the model can hear, or is open.
  Window cut(std::int64_t begin);
  /// Valid until the next cut.
  [[nodiscard]] std::span<const float> samples(const Window& window) const;
  /// Lets go of everything before a sample, reading up to it if need be.
  void discard_before(std::int64_t sample);

  /// Reads up to a sample or the end. Returns false if a live source has sent less so far.
  bool read_to(std::int64_t sample);

  [[nodiscard]] bool ended() const { return end() == limit_; }
  /// The samples that have been read, from the first.
  [[nodiscard]] std::int64_t end() const { return first_ + std::ssize(held_); }
  [[nodiscard]] std::optional<std::int64_t> length() const;

 private:
  SampleSource& source_;
  std::int64_t limit_;
  std::int64_t first_ = 0;
  std::vector<float> held_;
  std::int64_t last_open_end_ = 0;
};

}  // namespace kamerton::speech
