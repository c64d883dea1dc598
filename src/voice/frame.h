#pragma once

#include <array>

#include "base/token.h"

/// LFM2.5-Audio's speech. The backbone's state becomes a frame of codes in the depthformer, and
/// frames become spectra in the detokenizer.
namespace kamerton::voice {

inline constexpr int sample_rate = 24000;

/// 80 ms of speech, as a code from each codebook.
inline constexpr int codebooks = 8;
using Frame = std::array<Token, codebooks>;

/// The codes below this stand for sound. As a frame's first, it ends the speech.
inline constexpr Token end_code = 2048;
inline constexpr int code_count = end_code + 1;

/// A frame's sound is this many short-time spectra, each of log magnitudes and then phases.
inline constexpr int frame_spectra = 6;
inline constexpr int window_samples = 1280;
inline constexpr int hop_samples = 320;
inline constexpr int spectrum_bins = window_samples / 2 + 1;
inline constexpr int frame_floats = frame_spectra * 2 * spectrum_bins;
inline constexpr int frame_samples = frame_spectra * hop_samples;

}  // namespace kamerton::voice
