#include "speech/audio/reader.h"

#include <utility>

#include "base/error.h"
#include "speech/audio/module.h"
#include "speech/audio/module_loader.h"
#include "speech/audio/read_ahead.h"

namespace kamerton::speech {

void load_audio_module() {
  ffmpeg_module();
}

AudioReader::AudioReader(AudioInput input) {
  std::shared_ptr<Pipe> pipe = input.pipe();
  ffmpeg_module().function<decltype(kamerton_module_open_audio)>("kamerton_module_open_audio")(
      std::move(input), samples_);
  if (pipe) {
    samples_ = std::make_unique<ReadAhead>(std::move(samples_), std::move(pipe));
  }
}

std::size_t AudioReader::read(std::span<float> samples) {
  try {
    return damage_ ? 0 : samples_->read(samples);
  } catch (const FileError&) {
    damage_ = std::current_exception();
    return 0;
  }
}

void AudioReader::check_whole() const {
  if (damage_) {
    std::rethrow_exception(damage_);
  }
}

}  // namespace kamerton::speech
