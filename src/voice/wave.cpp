#include "voice/wave.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "voice/frame.h"

namespace kamerton::voice {
namespace {

constexpr int sample_bytes = 2;

void append_number(std::string& bytes, std::uint64_t value, int size) {
  for (int index = 0; index < size; ++index) {
    bytes.push_back(static_cast<char>(value >> (8 * index)));
  }
}

}  // namespace

std::string to_pcm(std::span<const float> samples) {
  std::string bytes;
  bytes.reserve(samples.size() * sample_bytes);
  for (const float sample : samples) {
    const float level = std::isnan(sample) ? 0 : std::clamp(sample * 32768, -32768.0F, 32767.0F);
    append_number(bytes, static_cast<std::uint64_t>(std::lrint(level)), sample_bytes);
  }
  return bytes;
}

std::string wav_header(std::optional<std::size_t> pcm_bytes) {
  constexpr std::uint64_t largest = std::numeric_limits<std::uint32_t>::max();
  const auto length = [&](std::size_t more) {
    return pcm_bytes ? std::min<std::uint64_t>(*pcm_bytes + more, largest) : largest;
  };
  std::string bytes = "RIFF";
  append_number(bytes, length(36), 4);
  bytes += "WAVEfmt ";
  append_number(bytes, 16, 4);  // The length of the format, which is:
  append_number(bytes, 1, 2);   // whole numbers,
  append_number(bytes, 1, 2);   // in one channel.
  append_number(bytes, sample_rate, 4);
  append_number(bytes, std::uint64_t{sample_rate} * sample_bytes, 4);
  append_number(bytes, sample_bytes, 2);
  append_number(bytes, std::uint64_t{8} * sample_bytes, 2);
  bytes += "data";
  append_number(bytes, length(0), 4);
  return bytes;
}

}  // namespace kamerton::voice
