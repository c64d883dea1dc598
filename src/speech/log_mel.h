#pragma once

#include <span>
#include <vector>

#include "speech/mel_spectrum.h"

namespace kamerton::speech {

/// The model hears 30 seconds at a time.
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
  static constexpr int points = 400;
  using Spectrum = MelSpectrum<points>;

  /// Writes a run of frames, as base-10 logarithms.
  void compute_run(int first_frame);

  int threads_;
  int bands_;
  Spectrum spectrum_;
  std::vector<float> padded_;
  std::vector<float> features_;
};

}  // namespace kamerton::speech
