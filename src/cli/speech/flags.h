#pragma once

#include <string>

#include "cli/flags.h"
#include "cli/load_flags.h"
#include "speech/transcriber.h"

/// The flags that whisper-cli, whisper-server and whisper-bench share.
namespace kamerton::cli {

struct DecodingSettings {
  speech::TranscribeOptions options;
  bool language_given = false;
  int windows = 1;
  std::string vad_path;

  void add_flags(Flags& flags);
  /// The part of those that `serve` has too.
  void add_vad_flags(Flags& flags);
  /// The options, with the voice activity detector's model. Throws FileError.
  [[nodiscard]] speech::TranscribeOptions load() const;
  /// Throws ArgumentError for a language that Whisper lacks.
  void set_language(const std::string& language);

  /// Room for these options, and for `least_decoders` whatever they are.
  [[nodiscard]] speech::SpeechCapacity capacity(int least_decoders = 1) const;
};

/// The most that a beam size or best-of may be.
inline constexpr int max_decoders = 16;

/// Those of the load flags that bear on a speech model, and whisper.cpp's own.
void add_speech_load_flags(Flags& flags, LoadSettings& settings);

}  // namespace kamerton::cli
