#include "speech/log_mel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/parallel_for.h"

namespace kamerton::speech {
namespace {

constexpr int points = 400;
constexpr int bins = points / 2 + 1;
constexpr float least_power = 1e-10F;
constexpr float kept_decades = 8;

/// A transform takes this many complex signals side by side, so that its loops vectorise. Each is
/// two real frames.
constexpr int lanes = 12;
constexpr int run_frames = 2 * lanes;
static_assert(window_frames % run_frames == 0);

struct Point {
  std::array<float, lanes> real;
  std::array<float, lanes> imaginary;
};
using Signals = std::array<Point, points>;

/// A pass of Stockham's FFT, after others whose radices multiply to `Stride`.
template <int Radix, int Stride>
void transform_pass(const Signals& input, std::span<const std::complex<float>> roots,
                    Signals& output) {
  constexpr int groups = points / Radix / Stride;
  for (int target = 0; target < groups * Radix; ++target) {
    const int group = target / Radix;
    for (int offset = 0; offset < Stride; ++offset) {
      Point sum{};
      for (int source = group; source < groups * Radix; source += groups) {
        const std::complex<float> root = roots[Stride * (target % Radix) * source % points];
        const Point& point = input[Stride * source + offset];
        for (int lane = 0; lane < lanes; ++lane) {
          sum.real[lane] += point.real[lane] * root.real() - point.imaginary[lane] * root.imag();
          sum.imaginary[lane] +=
              point.real[lane] * root.imag() + point.imaginary[lane] * root.real();
        }
      }
      output[Stride * target + offset] = sum;
    }
  }
}

void transform(Signals& signals, std::span<const std::complex<float>> roots) {
  Signals other;
  transform_pass<4, 1>(signals, roots, other);
  transform_pass<4, 4>(other, roots, signals);
  transform_pass<5, 16>(signals, roots, other);
  transform_pass<5, 80>(other, roots, signals);
}

/// Slaney's scale is linear up to 1 kHz, which is 15 mels, and then rises 6.4-fold in 27 mels.
double hertz_of(double mels) {
  return mels < 15 ? mels * 1000 / 15 : 1000 * std::pow(6.4, (mels - 15) / 27);
}

}  // namespace

LogMel::LogMel(int bands, int threads)
    : threads_(threads),
      filters_(make_filters(bands)),
      padded_(window_samples + points),
      features_(static_cast<std::size_t>(window_frames) * bands) {
  for (int index = 0; index < points; ++index) {
    roots_.emplace_back(std::polar(1.0, -2 * std::numbers::pi * index / points));
  }
}

/// Triangles of equal area, evenly spaced in mels.
std::vector<LogMel::Filter> LogMel::make_filters(int bands) {
  const double highest = 15 + 27 * std::log(sample_rate / 2000.0) / std::log(6.4);
  std::vector<Filter> filters(bands);
  for (int band = 0; band < bands; ++band) {
    const auto corner = [&](int index) { return hertz_of(highest * (band + index) / (bands + 1)); };
    const double low = corner(0);
    const double middle = corner(1);
    const double high = corner(2);
    Filter& filter = filters[band];
    filter.first_bin = static_cast<int>(low * points / sample_rate) + 1;
    for (int bin = filter.first_bin; bin < bins && bin < high * points / sample_rate; ++bin) {
      const double hertz = 1.0 * bin * sample_rate / points;
      const double height =
          std::min((hertz - low) / (middle - low), (high - hertz) / (high - middle));
      filter.weights.push_back(static_cast<float>(height * 2 / (high - low)));
    }
  }
  return filters;
}

void LogMel::compute_run(int first_frame) {
  Signals signals;
  for (int index = 0; index < points; ++index) {
    const float hann = (1 - roots_[index].real()) / 2;
    const float* samples = &padded_[first_frame * frame_samples + index];
    for (int lane = 0; lane < lanes; ++lane) {
      signals[index].real[lane] = hann * samples[lane * frame_samples];
      signals[index].imaginary[lane] = hann * samples[(lanes + lane) * frame_samples];
    }
  }
  transform(signals, roots_);

  // A real signal's spectrum is symmetric, which tells a lane's two frames apart.
  std::array<std::array<float, run_frames>, bins> powers;
  const auto power = [](float real, float imaginary) {
    return (real * real + imaginary * imaginary) / 4;
  };
  for (int bin = 0; bin < bins; ++bin) {
    const Point& own = signals[bin];
    const Point& mirror = signals[(points - bin) % points];
    for (int lane = 0; lane < lanes; ++lane) {
      powers[bin][lane] =
          power(own.real[lane] + mirror.real[lane], own.imaginary[lane] - mirror.imaginary[lane]);
      powers[bin][lanes + lane] =
          power(own.real[lane] - mirror.real[lane], own.imaginary[lane] + mirror.imaginary[lane]);
    }
  }

  for (std::size_t band = 0; band < filters_.size(); ++band) {
    std::array<float, run_frames> sums{};
    for (int bin = filters_[band].first_bin; const float weight : filters_[band].weights) {
      for (int frame = 0; frame < run_frames; ++frame) {
        sums[frame] += weight * powers[bin][frame];
      }
      ++bin;
    }
    for (int frame = 0; frame < run_frames; ++frame) {
      features_[(first_frame + frame) * filters_.size() + band] =
          std::log(std::max(sums[frame], least_power)) * std::numbers::log10e_v<float>;
    }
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

  const int runs =
      std::min(window_frames / run_frames,
               divide_up(static_cast<int>(samples.size()) + margin, run_frames * frame_samples));
  parallel_for(runs, threads_, [&](int run) { compute_run(run * run_frames); });
  std::fill(features_.begin() + std::ssize(filters_) * runs * run_frames, features_.end(),
            std::log10(least_power));

  const float floor = std::ranges::max(features_) - kept_decades;
  for (float& value : features_) {
    value = 1 + std::max(value, floor) * (10 / feature_decibels);
  }
  return features_;
}

}  // namespace kamerton::speech
