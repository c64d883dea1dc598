#include "speech/audio/ffmpeg/downmix.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

#include "speech/sample_source.h"

namespace kamerton::speech::ffmpeg {
namespace {

constexpr int max_block_samples = 48000;

/// Some programs write floats on the scale of integers, but nothing that is sound lies beyond.
bool is_sound(float sample) {
  return std::abs(sample) <= 0x1p31F;
}

double covariance(std::span<const float> left, std::span<const float> right) {
  const auto count = static_cast<double>(left.size());
  const auto mean = [&](std::span<const float> values) {
    return std::reduce(values.begin(), values.end(), 0.0) / count;
  };
  return std::transform_reduce(left.begin(), left.end(), right.begin(), 0.0) / count -
         mean(left) * mean(right);
}

/// Whether the sum of two signals has under half of their powers. Each is then mostly the other's
/// negative, so either one alone holds what both say.
bool cancel(std::span<const float> left, std::span<const float> right) {
  return -4 * covariance(left, right) > covariance(left, left) + covariance(right, right);
}

}  // namespace

Downmix::Downmix(const AVFrame& first)
    : format_(static_cast<AVSampleFormat>(first.format)),
      rate_(first.sample_rate),
      block_samples_(std::min(rate_ / 2, max_block_samples)),
      to_floats_(format_, rate_, rate_),
      to_model_rate_(AV_SAMPLE_FMT_FLT, rate_, sample_rate),
      channels_(first.ch_layout.nb_channels) {}

bool Downmix::takes(const AVFrame& frame) const {
  return frame.format == format_ && frame.sample_rate == rate_ &&
         frame.ch_layout.nb_channels == std::ssize(channels_);
}

bool Downmix::add(const AVFrame& frame) {
  const bool planar = av_sample_fmt_is_planar(format_) != 0;
  const std::size_t count = frame.nb_samples;
  const std::size_t channels = channels_.size();
  scratch_.clear();
  for (std::size_t plane = 0; plane < (planar ? channels : 1); ++plane) {
    to_floats_.convert(frame.extended_data[plane], planar ? count : count * channels, scratch_);
  }
  if (!std::ranges::all_of(scratch_, is_sound)) {
    return false;
  }
  for (std::size_t channel = 0; channel < channels; ++channel) {
    for (std::size_t index = 0; index < count; ++index) {
      channels_[channel].push_back(
          scratch_[planar ? channel * count + index : index * channels + channel]);
    }
  }
  return true;
}

void Downmix::mix(std::vector<float>& output) {
  const std::size_t count = channels_.front().size();
  if (count == 0) {
    return;
  }
  const std::vector<float> before = std::exchange(weights_, choose_weights());
  // Weights move over 10 ms, since a step would click.
  const std::size_t fade_samples = before.empty() ? 0 : std::min<std::size_t>(rate_ / 100, count);
  scratch_.assign(count, 0);
  for (std::size_t channel = 0; channel < channels_.size(); ++channel) {
    for (std::size_t index = 0; index < count; ++index) {
      const float weight = index < fade_samples
                               ? std::lerp(before[channel], weights_[channel],
                                           static_cast<float>(index) / fade_samples)
                               : weights_[channel];
      scratch_[index] += weight * channels_[channel][index];
    }
    channels_[channel].clear();
  }
  to_model_rate_.convert(scratch_.data(), count, output);
}

void Downmix::finish(std::vector<float>& output) {
  mix(output);
  to_model_rate_.finish(output);
}

std::vector<float> Downmix::choose_weights() const {
  std::vector<float> weights{1};
  std::vector<float> sum = channels_.front();
  for (const std::vector<float>& channel : std::span(channels_).subspan(1)) {
    const bool kept = !cancel(sum, channel);
    weights.push_back(kept ? 1 : 0);
    if (kept) {
      std::ranges::transform(sum, channel, sum.begin(), std::plus());
    }
  }
  const float total = std::reduce(weights.begin(), weights.end());
  for (float& weight : weights) {
    weight /= total;
  }
  return weights;
}

}  // namespace kamerton::speech::ffmpeg
