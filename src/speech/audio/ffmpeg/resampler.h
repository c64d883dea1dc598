#pragma once

#include <cstddef>
#include <vector>

#include "speech/audio/ffmpeg/library.h"

namespace kamerton::speech::ffmpeg {

/// Turns one channel, in any sample format, into floats at another rate or at the same.
class Resampler {
 public:
  Resampler(AVSampleFormat format, int from_rate, int to_rate);

  /// Appends to `output`, but for the few samples that the filter holds back.
  void convert(const void* samples, std::size_t count, std::vector<float>& output);
  /// Appends those. Nothing can be converted after it.
  void finish(std::vector<float>& output) { convert(nullptr, 0, output); }

 private:
  Owned<SwrContext> context_;
};

}  // namespace kamerton::speech::ffmpeg
