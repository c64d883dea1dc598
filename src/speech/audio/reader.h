#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "speech/audio/input.h"
#include "speech/sample_source.h"

struct soxr;

namespace kamerton::speech {

class Decoder;

/// Decodes a recording a block at a time, averages its channels and resamples it. libsndfile reads
/// WAV, FLAC, MP3, Ogg Vorbis and Opus, and `ffmpeg`, if it is installed, reads other containers.
///
/// Damage part of the way through ends the samples there, so that what precedes it is not lost.
/// `check_whole` then reports it.
class AudioReader final : public SampleSource {
 public:
  /// Throws FileError unless at least one sample can be read.
  explicit AudioReader(AudioInput input);
  ~AudioReader() override;

  std::size_t read(std::span<float> samples) override;
  [[nodiscard]] std::optional<std::int64_t> length() const override { return length_; }

  /// Throws FileError if the samples have ended early, at damage.
  void check_whole() const;

 private:
  /// Reads the first samples, or throws.
  void begin(std::unique_ptr<Decoder> decoder);
  bool ffmpeg_succeeds();
  void start(std::unique_ptr<Decoder> decoder);
  /// Replaces `ready_`, which is left empty only at the end.
  void refill();
  void decode_block();
  void resample(std::span<const float> block);

  AudioInput input_;
  std::unique_ptr<Decoder> decoder_;
  std::unique_ptr<soxr, void (*)(soxr*)> resampler_;
  std::optional<std::int64_t> length_;
  std::vector<float> block_;
  std::vector<float> ready_;
  std::size_t taken_ = 0;
  std::exception_ptr damage_;
};

}  // namespace kamerton::speech
