#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace kamerton::speech {

inline constexpr int sample_rate = 16000;

/// A recording, pulled a piece at a time as mono floats at `sample_rate`, with full scale at 1.
class SampleSource {
 public:
  SampleSource() = default;
  SampleSource(const SampleSource&) = delete;
  SampleSource& operator=(const SampleSource&) = delete;
  virtual ~SampleSource() = default;

  /// Waits until `read` has samples to give, or the end. Where sound arrives as it is made, it
  /// returns false now and then instead, so that what has come can be transcribed.
  virtual bool wait() { return true; }
  /// Writes the next samples, and returns how many. It returns 0 only at the end.
  virtual std::size_t read(std::span<float> samples) = 0;
  /// The number of samples in all, where it is known. It serves only to show progress.
  [[nodiscard]] virtual std::optional<std::int64_t> length() const { return std::nullopt; }
};

}  // namespace kamerton::speech
