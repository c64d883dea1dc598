#include "speech/audio/reader.h"

#include <utility>

#include "backends/registry/modules.h"
#include "base/error.h"
#include "speech/audio/module.h"

namespace kamerton::speech {
namespace {

Module open_module() {
  constexpr std::string_view file_name = "libkamerton_ffmpeg.so";
  constexpr std::string_view libraries = "FFmpeg's libavformat, libavcodec and libswresample";
  for (const std::filesystem::path& folder : default_module_folders()) {
    if (std::error_code absent; exists(folder / file_name, absent)) {
      return Module(folder / file_name, libraries);
    }
  }
  throw UnsupportedError(
      "recordings are read by lib/kamerton/{}, which is not installed; install {} with their "
      "headers, and rebuild",
      file_name, libraries);
}

const Module& audio_module() {
  static const Module module = open_module();
  return module;
}

}  // namespace

void load_audio_module() {
  audio_module();
}

AudioReader::AudioReader(AudioInput input) {
  audio_module().function<decltype(kamerton_module_open_audio)>("kamerton_module_open_audio")(
      std::move(input), samples_);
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
