#include "voice/inverse_stft.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <functional>
#include <utility>

#include "base/error.h"
#include "speech/fourier.h"

namespace kamerton::voice {
namespace {

constexpr int trimmed_samples = (window_samples - hop_samples) / 2;
constexpr int open_samples = frame_samples + window_samples - hop_samples;

/// A lane holds two real signals, and four lanes fill a vector.
using Transform = speech::Fourier<window_samples, 4>;

std::complex<float> bin_of(std::span<const float> spectra, int spectrum, int bin) {
  const auto own = spectra.subspan(std::size_t{2} * spectrum_bins * spectrum);
  const float magnitude = std::exp(own[bin]);
  const float phase = own[spectrum_bins + bin];
  const bool is_real = bin == 0 || bin == spectrum_bins - 1;
  return {magnitude * std::cos(phase), is_real ? 0 : magnitude * std::sin(phase)};
}

/// Leaves the signals of spectra 2k and 2k + 1 in lane k, times their length. The forward transform
/// of a spectrum in reverse order is its inverse.
void invert_spectra(std::span<const float> spectra, Transform::Signals& signals) {
  static const Transform fourier;
  signals = {};
  for (int lane = 0; lane < frame_spectra / 2; ++lane) {
    for (int bin = 0; bin < spectrum_bins; ++bin) {
      const std::complex<float> first = bin_of(spectra, 2 * lane, bin);
      const std::complex<float> second = bin_of(spectra, 2 * lane + 1, bin);
      Transform::Point& mirror = signals.at((window_samples - bin) % window_samples);
      mirror.real.at(lane) = first.real() - second.imag();
      mirror.imaginary.at(lane) = second.real() + first.imag();
      signals.at(bin).real.at(lane) = first.real() + second.imag();
      signals.at(bin).imaginary.at(lane) = second.real() - first.imag();
    }
  }
  fourier.transform(signals);
}

}  // namespace

InverseStft::InverseStft(std::span<const float> window)
    : window_(window), sums_(open_samples), weights_(open_samples), samples_(frame_samples) {
  KAMERTON_ASSERT(window.size() == window_samples);
}

std::span<const float> InverseStft::push(std::span<const float> spectra) {
  KAMERTON_ASSERT(spectra.size() == frame_floats);
  Transform::Signals signals;
  invert_spectra(spectra, signals);
  for (int spectrum = 0; spectrum < frame_spectra; ++spectrum) {
    for (int index = 0; index < window_samples; ++index) {
      const Transform::Point& point = signals.at(index);
      const float value = (spectrum % 2 == 0 ? point.real : point.imaginary).at(spectrum / 2);
      sums_[spectrum * hop_samples + index] += window_[index] * value / window_samples;
      weights_[spectrum * hop_samples + index] += window_[index] * window_[index];
    }
  }
  const auto samples = release(std::exchange(started_, true) ? 0 : trimmed_samples, frame_samples);
  for (std::vector<float>* values : {&sums_, &weights_}) {
    values->erase(values->begin(), values->begin() + frame_samples);
    values->resize(values->size() + frame_samples);
  }
  return samples;
}

std::span<const float> InverseStft::finish() {
  const auto samples = release(0, std::exchange(started_, false) ? trimmed_samples : 0);
  std::ranges::fill(sums_, 0.0F);
  std::ranges::fill(weights_, 0.0F);
  return samples;
}

std::span<const float> InverseStft::release(int begin, int end) {
  std::transform(sums_.begin() + begin, sums_.begin() + end, weights_.begin() + begin,
                 samples_.begin(), std::divides());
  return std::span(samples_).first(end - begin);
}

}  // namespace kamerton::voice
