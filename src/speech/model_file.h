#pragma once

#include <filesystem>

#include "models/whisper.h"
#include "speech/lexicon.h"

namespace kamerton::speech {

/// A Whisper model from either container, not yet on any device.
struct ModelFile {
  /// Throws FileError and UnsupportedError.
  static ModelFile open(const std::filesystem::path& path);

  WhisperModel model;
  Lexicon lexicon;
  int file_type = 0;  ///< GGUF's general.file_type.
};

}  // namespace kamerton::speech
