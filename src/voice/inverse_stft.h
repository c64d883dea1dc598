#pragma once

#include <span>
#include <vector>

#include "voice/frame.h"

namespace kamerton::voice {

/// Turns one utterance's spectra into samples as they come, by overlapping and adding. Its samples
/// are those of transforming all the spectra at once, with half a window less half a hop cut from
/// each end. So they number `frame_samples` for each frame, of which the last 20 ms wait for the
/// next.
class InverseStft {
 public:
  /// The window must outlive it.
  explicit InverseStft(std::span<const float> window);

  /// Takes a frame's spectra, and returns the samples that no later frame can change. Each result
  /// is valid until the next call.
  std::span<const float> push(std::span<const float> spectra);
  /// Returns the rest. The next frame then starts another utterance.
  std::span<const float> finish();

 private:
  /// Yields the samples [begin, end) of the sums.
  std::span<const float> release(int begin, int end);

  std::span<const float> window_;
  bool started_ = false;
  /// From where the next frame's first window starts.
  std::vector<float> sums_;
  std::vector<float> weights_;  ///< The same for the window's squares.
  std::vector<float> samples_;
};

}  // namespace kamerton::voice
