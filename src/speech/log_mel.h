#pragma once

#include <complex>
#include <span>
#include <vector>

#include "speech/sample_source.h"

namespace kamerton::speech {

/// Features advance by 10 ms a frame, and the model hears 30 seconds at a time.
inline constexpr int frame_samples = sample_rate / 100;
inline constexpr int window_frames = 3000;
inline constexpr int window_samples = window_frames * frame_samples;

/// One unit of a feature, in decibels.
inline constexpr float feature_decibels = 40;

/// Whisper's features: the logarithm of a short-time power spectrum in Slaney's mel bands, floored
/// 80 dB under the window's peak.
class LogMel {
 public:
  LogMel(int bands, int threads);

  /// The features of up to `window_samples` followed by silence, as [window_frames][bands]. They
  /// are valid until the next call.
  std::span<const float> compute(std::span<const float> samples);

 private:
  /// The bins that one band weighs.
  struct Filter {
    int first_bin = 0;
    std::vector<float> weights;
  };

  static std::vector<Filter> make_filters(int bands);
  /// Writes a run of frames, as base-10 logarithms.
  void compute_run(int first_frame);

  int threads_;
  std::vector<Filter> filters_;
  std::vector<std::complex<float>> roots_;
  std::vector<float> padded_;
  std::vector<float> features_;
};

}  // namespace kamerton::speech
