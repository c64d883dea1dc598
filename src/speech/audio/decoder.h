#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "speech/audio/container.h"
#include "speech/audio/input.h"

namespace kamerton::speech {

/// Turns one stream of an input, which must outlive it, into mono floats at the stream's own rate.
class Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  [[nodiscard]] virtual int rate() const = 0;
  /// In samples, where it is known.
  [[nodiscard]] virtual std::optional<std::int64_t> length() const { return std::nullopt; }
  /// Returns 0 at the end. Throws FileError where the stream is damaged or cut off, once all that
  /// precedes the place has been returned.
  virtual std::size_t read(std::span<float> samples) = 0;
  /// After the end: the stream that follows, if the input holds another.
  virtual std::optional<Stream> next_stream() { return std::nullopt; }
};

/// Throws FileError if libsndfile cannot read the stream's header.
std::unique_ptr<Decoder> decode_with_sndfile(AudioInput& input, const Stream& stream);

/// Runs `ffmpeg` on an input that is not a pipe. Null if that program is not installed.
std::unique_ptr<Decoder> decode_with_ffmpeg(AudioInput& input);

}  // namespace kamerton::speech
