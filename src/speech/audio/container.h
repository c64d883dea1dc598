#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "speech/audio/input.h"

/// The little that must be known of a container before libsndfile sees it. Left to itself, that
/// library needs a WAV's length, takes a file that is cut off for a short one, and stops without a
/// word after the first stream of an MP3 or Ogg file that holds several.
namespace kamerton::speech {

/// One stream of audio: a range of the input that libsndfile can take for a whole file.
struct Stream {
  /// The end of a pipe's stream whose header gives no length.
  static constexpr std::uint64_t endless = std::uint64_t{1} << 56;

  std::string_view format;  ///< "WAV".
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::string header;        ///< If not empty, it replaces the first bytes.
  bool cut_off = false;      ///< The container is known to end early.
  bool exact_length = true;  ///< Otherwise the decoder can only estimate it.
};

/// The stream that starts at `offset`, after any tags, if it is in a format that libsndfile reads.
/// A pipe is spooled unless it holds plain WAV.
std::optional<Stream> find_stream(AudioInput& input, std::uint64_t offset = 0);

/// The stream after `last`, of which a decoder has read as far as `position`.
std::optional<Stream> find_next_stream(AudioInput& input, const Stream& last,
                                       std::uint64_t position);

}  // namespace kamerton::speech
