#include "speech/audio/module_loader.h"

#include "base/error.h"

namespace kamerton {
namespace {

Module open_ffmpeg_module() {
  constexpr std::string_view file_name = "libkamerton_ffmpeg.so";
  constexpr std::string_view libraries = "FFmpeg's libavformat, libavcodec and libswresample";
  for (const std::filesystem::path& folder : default_module_folders()) {
    if (std::error_code absent; exists(folder / file_name, absent)) {
      return Module(folder / file_name, libraries);
    }
  }
  throw UnsupportedError(
      "images and recordings are read by lib/kamerton/{}, which is not installed; install {} with "
      "their headers, and rebuild",
      file_name, libraries);
}

}  // namespace

const Module& ffmpeg_module() {
  static const Module module = open_ffmpeg_module();
  return module;
}

}  // namespace kamerton
