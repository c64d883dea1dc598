#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "speech/audio/ffmpeg/library.h"
#include "speech/audio/input.h"

namespace kamerton::speech::ffmpeg {

/// Holds a container to the length that it states. FFmpeg's demuxers end without a word both where
/// a file is cut off and where its header counts only part of its sound.
class LengthCheck {
 public:
  /// Takes a container whose header has just been read, so that none of its lengths is an estimate.
  /// `signature` is the input's first four bytes.
  LengthCheck(AudioInput& input, AVFormatContext& format, std::string signature);

  /// Whether the container states a length, which may be that of another stream than the track.
  [[nodiscard]] bool needs_every_stream() const { return stated_seconds_ || is("flv"); }
  /// Sees each packet. Returns false, and shortens the packet, if the sound ends
  /// before the packet does.
  bool admit(AVPacket& packet);
  /// At the end, once `seconds` of the track are decoded: throws FileError if it should have more.
  void finish(AVStream& track, double seconds);

 private:
  enum class Sequel { tags, sound, recording };

  [[nodiscard]] bool is(std::string_view demuxer) const;
  /// The least size of the input, for the containers whose demuxers do not pass a length on, or
  /// shorten it to suit what is there.
  std::optional<std::uint64_t> read_stated_bytes();
  /// What the input holds after the chunk of sound that ends at `offset`.
  Sequel find_sequel(std::uint64_t offset);
  bool is_cut_off(AVStream& track);

  AudioInput& input_;
  AVFormatContext& format_;
  std::string signature_;
  std::optional<double> stated_seconds_;
  std::optional<std::uint64_t> stated_bytes_;
  double reached_seconds_ = 0;
  std::optional<std::uint64_t> reached_offset_;
  /// A WAV file's: where its header says that the sound ends, and what was found there.
  std::optional<std::uint64_t> stated_end_;
  bool end_is_placeholder_ = false;
  std::optional<Sequel> sequel_;
};

}  // namespace kamerton::speech::ffmpeg
