#pragma once

#include <span>
#include <vector>

#include "speech/fourier.h"
#include "speech/sample_source.h"

namespace kamerton::speech {

/// Features advance by 10 ms a frame.
inline constexpr int frame_samples = sample_rate / 100;

/// A short-time power spectrum in Slaney's mel bands, for frames of 400 or 512 points. Any number
/// of threads may share one.
template <int Points>
class MelSpectrum {
 public:
  /// It takes this many frames at a time.
  static constexpr int run_frames = 24;
  static constexpr int run_samples = (run_frames - 1) * frame_samples + Points;

  /// The window has a weight for each point.
  MelSpectrum(std::vector<float> window, int bands);

  /// Writes a run's powers, as [frame][band]. Its first frame starts with the first sample.
  void compute_run(std::span<const float> samples, std::span<float> powers) const;

 private:
  /// Each lane is two real frames.
  using Transform = Fourier<Points, run_frames / 2>;

  /// The bins that one band weighs.
  struct Filter {
    int first_bin = 0;
    std::vector<float> weights;
  };

  std::vector<float> window_;
  std::vector<Filter> filters_;
  Transform fourier_;
};

}  // namespace kamerton::speech
