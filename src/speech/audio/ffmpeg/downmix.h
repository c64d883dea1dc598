#pragma once

#include <vector>

#include "speech/audio/ffmpeg/resampler.h"

namespace kamerton::speech::ffmpeg {

/// Turns frames of one rate, format and number of channels into the model's samples.
///
/// It averages the channels. A miswired cable or a stereo effect can make one channel the negative
/// of another, and their mean silence. So it works in blocks of half a second, and leaves out of
/// each the channels that would cancel the others there.
class Downmix {
 public:
  explicit Downmix(const AVFrame& first);

  [[nodiscard]] bool takes(const AVFrame& frame) const;
  /// False, and nothing is added, if some of the frame's samples are not numbers or are huge.
  [[nodiscard]] bool add(const AVFrame& frame);
  [[nodiscard]] bool has_block() const { return channels_.front().size() >= block_samples_; }

  /// Appends what has been added to `output`, but for the last few samples.
  void mix(std::vector<float>& output);
  /// Appends all that is left. Nothing can be added after it.
  void finish(std::vector<float>& output);

 private:
  [[nodiscard]] std::vector<float> choose_weights() const;

  AVSampleFormat format_;
  int rate_;
  std::size_t block_samples_;
  Resampler to_floats_;
  Resampler to_model_rate_;
  std::vector<std::vector<float>> channels_;
  std::vector<float> weights_;  ///< Of each channel in the last block.
  std::vector<float> scratch_;
};

}  // namespace kamerton::speech::ffmpeg
