#pragma once

#include <span>
#include <vector>

#include "models/model.h"

namespace kamerton {

class Metadata;

/// A head of the decoder's cross attention that follows the speech as the text goes on.
struct AlignmentHead {
  int layer = 0;
  int head = 0;
};

/// Whisper as one program with two entry points. Its `layers` are the encoder's, so placement keeps
/// the decoder together, on the device that the encoder's results go to.
struct WhisperModel : Model {
  /// The encoder's rows for a window of 30 seconds. Each stands for two frames of features.
  static constexpr int audio_context = 1500;

  int mel_bands = 0;
  int width = 0;
  int heads = 0;
  int encoder_layers = 0;
  int decoder_layers = 0;
  int text_context = 0;
  std::vector<int> cross_attention;            ///< The op of each of the decoder's layers.
  std::vector<AlignmentHead> alignment_heads;  ///< Empty unless the file names them.

  /// Takes a window's features as one sequence, whose tokens are its positions, and makes that a
  /// memory for the text to attend to.
  [[nodiscard]] const EntryPoint& encoder() const { return program.entry_points.back(); }
};

/// Throws as `build_model` does.
WhisperModel build_whisper(const Metadata& metadata, std::span<const Tensor> tensors);

}  // namespace kamerton
