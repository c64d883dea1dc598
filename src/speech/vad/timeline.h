#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "speech/sample_source.h"
#include "speech/transcript.h"

namespace kamerton::speech {

/// The parts of a recording that the model hears, one after another with a short gap between them.
/// Positions count samples.
class Timeline {
 public:
  /// The silence that stands for a longer one, and keeps sentences apart.
  static constexpr std::int64_t gap = sample_rate * 2 / 5;

  struct Part {
    std::int64_t begin = 0;  ///< In the recording.
    std::int64_t end = 0;
    std::int64_t heard_at = 0;

    [[nodiscard]] std::int64_t heard_end() const { return heard_at + end - begin; }
  };

  /// Adds a range that starts no earlier than the last. One within a gap of that joins it.
  void keep(std::int64_t begin, std::int64_t end);
  [[nodiscard]] std::span<const Part> parts() const { return parts_; }

  // These need a part.

  /// The last that is heard from `position` or earlier.
  [[nodiscard]] const Part& part_at(std::int64_t position) const;
  [[nodiscard]] std::int64_t in_recording(std::int64_t position) const;
  /// Gives a segment that has words the recording's times. A word that lies across a gap goes to
  /// the side that has more of it.
  void restore_times(TranscriptSegment& segment) const;

 private:
  std::vector<Part> parts_;
};

}  // namespace kamerton::speech
