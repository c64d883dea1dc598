#pragma once

#include <exception>
#include <memory>

#include "speech/audio/input.h"
#include "speech/sample_source.h"

namespace kamerton::speech {

/// Opens the module that decodes recordings, unless that has been done. Throws UnsupportedError if
/// it is not installed, and DeviceError if it does not load.
void load_audio_module();

/// Decodes a recording a block at a time. The samples follow the container's clock, so where the
/// sound starts late or pauses there is silence.
///
/// A recording that is cut off or damaged still gives all the samples that can be had.
/// `check_whole` then reports it.
class AudioReader final : public SampleSource {
 public:
  /// Throws as `load_audio_module` does, and FileError unless at least one sample can be read.
  explicit AudioReader(AudioInput input);

  bool wait() override { return damage_ || samples_->wait(); }
  std::size_t read(std::span<float> samples) override;
  [[nodiscard]] std::optional<std::int64_t> length() const override { return samples_->length(); }

  /// Throws FileError if the samples have ended, and some were missing.
  void check_whole() const;

 private:
  std::unique_ptr<SampleSource> samples_;
  std::exception_ptr damage_;
};

}  // namespace kamerton::speech
