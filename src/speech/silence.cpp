#include "speech/silence.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "speech/log_mel.h"

namespace kamerton::speech {
namespace {

/// The value that `share` of the others lie below.
float quantile(std::vector<float> values, double share) {
  const auto nth =
      values.begin() + static_cast<std::ptrdiff_t>(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, nth);
  return *nth;
}

/// The variance of each whole frame.
std::vector<float> frame_powers(std::span<const float> samples) {
  std::vector<float> powers;
  for (; samples.size() >= frame_samples; samples = samples.subspan(frame_samples)) {
    const auto frame = samples.first<frame_samples>();
    const float mean = std::reduce(frame.begin(), frame.end()) / frame_samples;
    powers.push_back(std::transform_reduce(
        frame.begin(), frame.end(), 0.0F, std::plus(),
        [&](float value) { return (value - mean) * (value - mean) / frame_samples; }));
  }
  return powers;
}

/// The power that stressed vowels reach.
float speech_power(const std::vector<float>& powers) {
  return quantile(powers, 0.9);
}

}  // namespace

bool is_steady(std::span<const float> features, int frames) {
  // About what the last bit of 16 gives.
  constexpr float faintest = -0.9F;
  // Means over tiles of 200 ms by 10 bands move by 2 or 3 dB in noise. Any syllable moves one more.
  constexpr int tile_frames = 20;
  constexpr int tile_bands = 10;
  constexpr float least_rise = 4.5F / feature_decibels;
  // A sound that is cut off spreads over all the bands of these.
  constexpr int edge_frames = 3;
  constexpr int fewest_tiles = 4;

  if (std::ranges::max(features) < faintest) {
    return true;
  }
  std::vector<float> means(std::max(0, frames - 2 * edge_frames) / tile_frames);
  if (means.size() < fewest_tiles) {
    return false;
  }
  const std::size_t bands = features.size() / window_frames;
  for (std::size_t band = 0; band + tile_bands <= bands; band += tile_bands) {
    std::size_t frame = edge_frames;
    for (float& mean : means) {
      mean = 0;
      for (const std::size_t end = frame + tile_frames; frame < end; ++frame) {
        const auto row = features.subspan(frame * bands + band, tile_bands);
        mean += std::reduce(row.begin(), row.end()) / (tile_frames * tile_bands);
      }
    }
    if (std::ranges::max(means) - quantile(means, 0.25) > least_rise) {
      return false;
    }
  }
  return true;
}

std::size_t dead_air(std::span<const float> samples) {
  // A few of the last bits of 16.
  constexpr float faintest = 1e-4F;
  constexpr std::ptrdiff_t margin = sample_rate / 2;
  const auto first =
      std::ranges::find_if(samples, [](float value) { return std::abs(value) > faintest; });
  const std::ptrdiff_t count = first - samples.begin();
  return count > 2 * margin ? (count - margin) / frame_samples * frame_samples : 0;
}

Pause find_pause(std::span<const float> samples, std::size_t first, std::size_t last) {
  // Longer than the closure of any consonant.
  constexpr int pause_frames = 24;
  const std::vector<float> powers = frame_powers(samples);
  const float speech = speech_power(powers);
  const auto frames = static_cast<int>(powers.size());
  const auto mean_before = [&](int end, int count) {
    return std::reduce(powers.begin() + end - count, powers.begin() + end) /
           static_cast<float>(count);
  };

  // A long pause is likelier to end a sentence than a short one. Among equals, the last is best.
  int best = 0;
  float lowest = 0;
  const auto frame_of = [&](std::size_t sample) {
    return std::clamp(static_cast<int>(sample / frame_samples), pause_frames,
                      frames - pause_frames);
  };
  for (int middle = frame_of(first); middle <= frame_of(last); ++middle) {
    const float cost = mean_before(middle + pause_frames / 2, pause_frames) +
                       mean_before(middle + pause_frames, 2 * pause_frames) / 16;
    if (best == 0 || cost <= lowest) {
      best = middle;
      lowest = cost;
    }
  }
  // The quietest frames show the background, unless that is nearly as loud as the speech.
  const float background = std::min(1.25F * quantile(powers, 0.05), speech / 4);
  return {static_cast<std::size_t>(best) * frame_samples,
          mean_before(best + pause_frames / 2, pause_frames) <= background + speech / 50};
}

std::vector<Sound> find_sounds(std::span<const float> samples) {
  // The faintest consonants lie this far under the loudest vowels.
  constexpr float faintest_share = 3e-4F;
  // A shorter silence may be a consonant's closure, and a shorter sound is a click.
  constexpr std::int64_t least_pause = std::int64_t{18} * frame_samples;
  constexpr std::int64_t least_sound = std::int64_t{4} * frame_samples;
  const std::vector<float> powers = frame_powers(samples);
  if (powers.empty()) {
    return {};
  }
  const float least =
      std::max(2.5F * quantile(powers, 0.05), faintest_share * quantile(powers, 0.98));
  std::vector<Sound> sounds;
  for (std::int64_t end = 0; const float power : powers) {
    end += frame_samples;
    if (power <= least) {
      continue;
    }
    if (sounds.empty() || end - sounds.back().end > least_pause) {
      sounds.push_back({end - frame_samples, end});
    }
    sounds.back().end = end;
  }
  std::erase_if(sounds, [](Sound sound) { return sound.end - sound.begin < least_sound; });
  return sounds;
}

double loud_seconds(std::span<const float> samples, std::size_t first) {
  constexpr float loud_share = 0.05F;
  const std::vector<float> powers = frame_powers(samples);
  if (first / frame_samples >= powers.size()) {
    return 0;
  }
  const float least = 2 * quantile(powers, 0.05) + loud_share * speech_power(powers);
  const auto count = std::ranges::count_if(std::span(powers).subspan(first / frame_samples),
                                           [&](float power) { return power > least; });
  return static_cast<double>(count) * frame_samples / sample_rate;
}

}  // namespace kamerton::speech
