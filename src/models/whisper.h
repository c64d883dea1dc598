#pragma once

#include <cstdint>
#include <span>

#include "program/program.h"

namespace kamerton {

class Metadata;

/// Whisper as one program with two entry points. Its `layers` are the encoder's, so placement keeps
/// the decoder together, on the device that the encoder's results go to.
struct WhisperModel {
  /// The encoder's rows for a window of 30 seconds. Each stands for two frames of features.
  static constexpr int audio_context = 1500;

  Program program;
  /// Takes a window as one segment, whose tokens are its positions and whose rows are in
  /// `features`. It leaves the memory for cross attention in the segment's pages.
  OpRange encode;
  /// Takes text, with those pages among the batch's memories.
  OpRange decode;
  ActivationId features = 0;

  int mel_bands = 0;
  int width = 0;
  int heads = 0;
  int encoder_layers = 0;
  int decoder_layers = 0;
  int text_context = 0;
  int vocabulary = 0;
  std::uint64_t parameters = 0;
  std::uint64_t weight_bytes = 0;
};

/// Throws as `build_model` does.
WhisperModel build_whisper(const Metadata& metadata, std::span<const Tensor> tensors);

}  // namespace kamerton
