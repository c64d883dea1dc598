#pragma once

#include <array>
#include <filesystem>
#include <vector>

namespace kamerton {

/// Silero's voice activity detector for 16 kHz, from whisper.cpp's file of it. Versions 5 and 6
/// have this one shape.
struct SileroBin {
  static constexpr int chunk_samples = 512;
  static constexpr int context_samples = 64;  ///< A chunk is heard after this many of the last.
  static constexpr int spectrum_samples = 256;
  static constexpr int taps = 3;
  /// The spectrum's bins, and then the outputs of each convolution.
  static constexpr std::array channels{129, 128, 64, 64, 128};
  static constexpr int state_width = 128;

  struct Layer {
    std::vector<float> weights;  ///< [outputs][inputs], and in a convolution then [taps].
    std::vector<float> bias;
  };

  /// Throws FileError for a damaged file or another model, and UnsupportedError for another shape.
  static SileroBin open(const std::filesystem::path& path);

  std::vector<float> basis;  ///< [real, imaginary][bins][spectrum_samples]
  std::array<Layer, channels.size() - 1> convolutions;
  // The LSTM's gates, in the order input, forget, cell, output.
  Layer gates_of_input;
  Layer gates_of_state;
  Layer output;
};

}  // namespace kamerton
