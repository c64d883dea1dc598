#include "speech/audio/reader.h"

#include <soxr.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "speech/audio/decoder.h"

namespace kamerton::speech {
namespace {

constexpr std::size_t block_samples = 4096;

/// Some programs write floats on the scale of integers, but nothing that is sound lies beyond.
bool is_sound(float sample) {
  return std::abs(sample) <= 0x1p31F;
}

}  // namespace

AudioReader::AudioReader(AudioInput input)
    : input_(std::move(input)), resampler_(nullptr, soxr_delete), block_(block_samples) {
  const std::string first_bytes = input_.peek(0, 16);
  if (first_bytes.empty()) {
    throw FileError("{} is empty", input_.name());
  }
  if (const std::optional<Stream> stream = find_stream(input_)) {
    try {
      begin(decode_with_sndfile(input_, *stream));
    } catch (const FileError&) {
      if (!ffmpeg_succeeds()) {
        throw;
      }
    }
  } else if (auto decoder = decode_with_ffmpeg(input_)) {
    begin(std::move(decoder));
  } else {
    throw FileError(
        "{} is not WAV, FLAC, MP3, Ogg or Opus: it starts with {}; install ffmpeg to read other "
        "formats",
        input_.name(), quote(first_bytes));
  }
}

AudioReader::~AudioReader() = default;

std::size_t AudioReader::read(std::span<float> samples) {
  if (taken_ == ready_.size()) {
    refill();
  }
  const std::size_t count = std::min(samples.size(), ready_.size() - taken_);
  std::copy_n(ready_.data() + taken_, count, samples.data());
  taken_ += count;
  return count;
}

void AudioReader::check_whole() const {
  if (damage_ && taken_ == ready_.size()) {
    std::rethrow_exception(damage_);
  }
}

void AudioReader::begin(std::unique_ptr<Decoder> decoder) {
  const std::optional<std::int64_t> length = decoder->length();
  length_ = length ? std::optional(*length * sample_rate / decoder->rate()) : std::nullopt;
  start(std::move(decoder));
  refill();
  if (ready_.empty()) {
    check_whole();
    throw FileError("{} holds no audio, only a header", input_.name());
  }
}

/// A container that libsndfile knows may hold a codec that only ffmpeg has, such as Speex in Ogg.
bool AudioReader::ffmpeg_succeeds() {
  // Only a header that libsndfile refused counts: what it opened and found wanting is damaged.
  auto decoder = input_.size() && !damage_ ? decode_with_ffmpeg(input_) : nullptr;
  try {
    if (decoder) {
      begin(std::move(decoder));
    }
  } catch (const FileError&) {
    return false;
  }
  return !ready_.empty();
}

void AudioReader::start(std::unique_ptr<Decoder> decoder) {
  decoder_ = std::move(decoder);
  if (decoder_->rate() != sample_rate) {
    soxr_error_t error = nullptr;
    resampler_.reset(
        soxr_create(decoder_->rate(), sample_rate, 1, &error, nullptr, nullptr, nullptr));
    if (error != nullptr) {
      throw ResourceError("cannot resample {}: {}", input_.name(), error);
    }
  }
}

void AudioReader::refill() {
  ready_.clear();
  taken_ = 0;
  while (ready_.empty() && decoder_) {
    try {
      decode_block();
    } catch (const FileError&) {
      damage_ = std::current_exception();
      decoder_.reset();
      resample({});
    }
  }
}

void AudioReader::decode_block() {
  const auto block = std::span(block_).first(decoder_->read(block_));
  if (!std::ranges::all_of(block, is_sound)) {
    throw FileError("{} is damaged: some of its samples are not numbers, or are huge",
                    input_.name());
  }
  resample(block);
  if (block.empty()) {
    const std::optional<Stream> next = std::exchange(decoder_, nullptr)->next_stream();
    if (next) {
      length_.reset();
      start(decode_with_sndfile(input_, *next));
    }
  }
}

/// Appends to `ready_`. An empty block ends the stream, and brings out what the filter still holds.
void AudioReader::resample(std::span<const float> block) {
  if (!resampler_) {
    ready_.insert(ready_.end(), block.begin(), block.end());
    return;
  }
  const float* input = block.empty() ? nullptr : block.data();
  std::size_t left = block.size();
  for (std::size_t made = block_samples; made == block_samples; left = 0) {
    const std::size_t size = ready_.size();
    ready_.resize(size + block_samples);
    const soxr_error_t error =
        soxr_process(resampler_.get(), input, left, nullptr, &ready_[size], block_samples, &made);
    if (error != nullptr) {
      throw ResourceError("cannot resample {}: {}", input_.name(), error);
    }
    ready_.resize(size + made);
  }
  if (block.empty()) {
    resampler_.reset();
  }
}

}  // namespace kamerton::speech
