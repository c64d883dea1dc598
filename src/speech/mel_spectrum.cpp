#include "speech/mel_spectrum.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace kamerton::speech {
namespace {

/// Slaney's scale is linear up to 1 kHz, which is 15 mels, and then rises 6.4-fold in 27 mels.
double hertz_of(double mels) {
  return mels < 15 ? mels * 1000 / 15 : 1000 * std::pow(6.4, (mels - 15) / 27);
}

}  // namespace

/// The filters are triangles of equal area, evenly spaced in mels.
template <int Points>
MelSpectrum<Points>::MelSpectrum(std::vector<float> window, int bands)
    : window_(std::move(window)), filters_(bands) {
  KAMERTON_ASSERT(window_.size() == Points);
  const double highest = 15 + 27 * std::log(sample_rate / 2000.0) / std::log(6.4);
  for (int band = 0; band < bands; ++band) {
    const auto corner = [&](int index) { return hertz_of(highest * (band + index) / (bands + 1)); };
    const double low = corner(0);
    const double middle = corner(1);
    const double high = corner(2);
    Filter& filter = filters_[band];
    filter.first_bin = static_cast<int>(low * Points / sample_rate) + 1;
    for (int bin = filter.first_bin; bin <= Points / 2 && bin < high * Points / sample_rate;
         ++bin) {
      const double hertz = 1.0 * bin * sample_rate / Points;
      const double height =
          std::min((hertz - low) / (middle - low), (high - hertz) / (high - middle));
      filter.weights.push_back(static_cast<float>(height * 2 / (high - low)));
    }
  }
}

template <int Points>
void MelSpectrum<Points>::compute_run(std::span<const float> samples,
                                      std::span<float> powers) const {
  constexpr int lanes = run_frames / 2;
  KAMERTON_ASSERT(samples.size() >= run_samples && powers.size() == run_frames * filters_.size());
  typename Transform::Signals signals;
  for (int index = 0; index < Points; ++index) {
    for (int lane = 0; lane < lanes; ++lane) {
      signals[index].real[lane] = window_[index] * samples[index + lane * frame_samples];
      signals[index].imaginary[lane] =
          window_[index] * samples[index + (lanes + lane) * frame_samples];
    }
  }
  fourier_.transform(signals);

  // A real signal's spectrum is symmetric, which tells a lane's two frames apart.
  std::array<std::array<float, run_frames>, Points / 2 + 1> bins;
  const auto power = [](float real, float imaginary) {
    return (real * real + imaginary * imaginary) / 4;
  };
  for (int bin = 0; bin <= Points / 2; ++bin) {
    const auto& own = signals[bin];
    const auto& mirror = signals[(Points - bin) % Points];
    for (int lane = 0; lane < lanes; ++lane) {
      bins[bin][lane] =
          power(own.real[lane] + mirror.real[lane], own.imaginary[lane] - mirror.imaginary[lane]);
      bins[bin][lanes + lane] =
          power(own.real[lane] - mirror.real[lane], own.imaginary[lane] + mirror.imaginary[lane]);
    }
  }

  for (std::size_t band = 0; band < filters_.size(); ++band) {
    std::array<float, run_frames> sums{};
    for (int bin = filters_[band].first_bin; const float weight : filters_[band].weights) {
      for (int frame = 0; frame < run_frames; ++frame) {
        sums[frame] += weight * bins[bin][frame];
      }
      ++bin;
    }
    for (int frame = 0; frame < run_frames; ++frame) {
      powers[frame * filters_.size() + band] = sums[frame];
    }
  }
}

template class MelSpectrum<400>;
template class MelSpectrum<512>;

}  // namespace kamerton::speech
