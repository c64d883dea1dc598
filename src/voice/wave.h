#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

namespace kamerton::voice {

/// Signed 16-bit samples, least significant byte first. Full scale is 1, and louder ones are
/// clipped.
std::string to_pcm(std::span<const float> samples);

/// What precedes that many bytes of those in a WAV file. Without a count it has the largest, which
/// readers take to mean a stream.
std::string wav_header(std::optional<std::size_t> pcm_bytes);

}  // namespace kamerton::voice
