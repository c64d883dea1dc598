#include "media/sound/features.h"

#include <algorithm>
#include <cmath>

#include "speech/mel_spectrum.h"

namespace kamerton {
namespace {

constexpr int transform_points = 512;
using Spectrum = speech::MelSpectrum<transform_points>;

/// A symmetric Hann window of 25 ms, in the middle of the points.
std::vector<float> centred_window() {
  constexpr int length = 400;
  std::vector<float> window(transform_points);
  std::ranges::copy(speech::hann_window(length - 1), &window[(transform_points - length) / 2]);
  return window;
}

void standardize_bands(std::span<float> features, std::size_t bands) {
  const std::size_t frames = features.size() / bands;
  std::vector<double> means(bands);
  std::vector<double> squares(bands);
  const auto for_each_value = [&](const auto& function) {
    for (std::size_t frame = 0; frame < frames; ++frame) {
      for (std::size_t band = 0; band < bands; ++band) {
        function(features[frame * bands + band], band);
      }
    }
  };
  for_each_value([&](float value, std::size_t band) { means[band] += value; });
  for (double& mean : means) {
    mean /= static_cast<double>(frames);
  }
  for_each_value([&](float& value, std::size_t band) {
    value = static_cast<float>(value - means[band]);
    squares[band] += value * value;
  });
  std::vector<float> deviations;
  deviations.reserve(bands);
  for (const double sum : squares) {
    const double variance = frames > 1 ? sum / static_cast<double>(frames - 1) : 0;
    deviations.push_back(static_cast<float>(std::sqrt(variance) + 1e-5));
  }
  for_each_value([&](float& value, std::size_t band) { value /= deviations[band]; });
}

}  // namespace

std::vector<float> conformer_features(std::span<const float> samples, int bands) {
  constexpr float emphasis = 0.97F;
  constexpr float least_power = 0x1p-24F;
  constexpr std::size_t run_step = std::size_t{Spectrum::run_frames} * speech::frame_samples;
  const std::size_t runs = samples.size() / run_step + 1;
  std::vector<float> padded(runs * run_step + transform_points);
  for (std::size_t index = 0; index < samples.size(); ++index) {
    padded[transform_points / 2 + index] =
        samples[index] - (index > 0 ? emphasis * samples[index - 1] : 0);
  }

  const Spectrum spectrum(centred_window(), bands);
  const std::size_t run_floats = std::size_t{Spectrum::run_frames} * bands;
  std::vector<float> features(runs * run_floats);
  for (std::size_t run = 0; run < runs; ++run) {
    spectrum.compute_run(std::span(padded).subspan(run * run_step),
                         std::span(features).subspan(run * run_floats, run_floats));
  }
  features.resize(samples.size() / speech::frame_samples * bands);
  for (float& value : features) {
    value = std::log(value + least_power);
  }
  standardize_bands(features, bands);
  features.resize(features.size() + bands);
  return features;
}

}  // namespace kamerton
