#include "speech/log_mel.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/parallel_for.h"

namespace kamerton::speech {
namespace {

constexpr float least_power = 1e-10F;
constexpr float kept_decades = 8;

}  // namespace

LogMel::LogMel(int bands, int threads)
    : threads_(threads),
      bands_(bands),
      spectrum_(hann_window(points), bands),
      padded_(window_samples + points),
      features_(static_cast<std::size_t>(window_frames) * bands) {}

void LogMel::compute_run(int first_frame) {
  static_assert(window_frames % Spectrum::run_frames == 0);
  const std::size_t first = first_frame;
  const auto run =
      std::span(features_).subspan(first * bands_, std::size_t{Spectrum::run_frames} * bands_);
  spectrum_.compute_run(std::span(padded_).subspan(first * frame_samples), run);
  for (float& value : run) {
    value = std::log(std::max(value, least_power)) * std::numbers::log10e_v<float>;
  }
}

std::span<const float> LogMel::compute(std::span<const float> samples) {
  KAMERTON_ASSERT(samples.size() <= window_samples);
  // Frames are centred, so the window is mirrored for half of one at each end.
  constexpr int margin = points / 2;
  const auto first = padded_.begin() + margin;
  const auto end = first + window_samples;
  std::fill(std::ranges::copy(samples, first).out, end, 0.0F);
  std::reverse_copy(first + 1, first + 1 + margin, padded_.begin());
  std::reverse_copy(end - 1 - margin, end - 1, end);

  constexpr int run_frames = Spectrum::run_frames;
  const int runs =
      std::min(window_frames / run_frames,
               divide_up(static_cast<int>(samples.size()) + margin, run_frames * frame_samples));
  parallel_for(runs, threads_, [&](int run) { compute_run(run * run_frames); });
  std::fill(features_.begin() + std::ptrdiff_t{bands_} * runs * run_frames, features_.end(),
            std::log10(least_power));

  const float floor = std::ranges::max(features_) - kept_decades;
  for (float& value : features_) {
    value = 1 + std::max(value, floor) * (10 / feature_decibels);
  }
  return features_;
}

}  // namespace kamerton::speech
