#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <string>

#include "speech/audio/ffmpeg/length_check.h"
#include "speech/audio/ffmpeg/library.h"
#include "speech/audio/input.h"

namespace kamerton::speech::ffmpeg {

/// The packets of a container's default audio track, or else of its first. The library sees the
/// input's bytes and not its name, and can open nothing else. Throws FileError.
class Demuxer {
 public:
  explicit Demuxer(AudioInput input);
  Demuxer(const Demuxer&) = delete;
  Demuxer& operator=(const Demuxer&) = delete;
  ~Demuxer() = default;

  [[nodiscard]] const std::string& name() const { return input_.name(); }
  [[nodiscard]] const AVStream& track() const { return *track_; }
  /// The time at which a player starts: that of the earliest stream, sound or picture.
  [[nodiscard]] std::optional<double> start_seconds() const {
    return to_seconds(format_->start_time);
  }
  /// It may be an estimate.
  [[nodiscard]] std::optional<double> seconds() const { return to_seconds(format_->duration); }
  /// Whether its clock may be reset, as where a broadcast is spliced.
  [[nodiscard]] bool clock_may_jump() const {
    return (format_->iformat->flags & AVFMT_TS_DISCONT) != 0;
  }

  /// Valid until the next call. Null at the end.
  const AVPacket* next();
  /// After the end, with `seconds` decoded: throws if the container should have held more.
  void check_whole(double seconds);

 private:
  void open_bytes();
  void open_container();
  void choose_track();
  /// Reads a packet of any stream into `packet_`. False at the end.
  bool read_packet();
  void rethrow_read_failure() const;

  AudioInput input_;
  std::int64_t position_ = 0;
  std::exception_ptr read_failure_;  ///< An exception must not pass through the library.
  Owned<AVIOContext> bytes_;
  Owned<AVFormatContext> format_;
  std::optional<LengthCheck> length_check_;
  AVStream* track_ = nullptr;
  Owned<AVPacket> packet_ = own(av_packet_alloc());
  bool packet_waits_ = false;  ///< It was read to find the track.
  bool ended_ = false;
  int status_ = 0;  ///< Negative if the demuxer gave up before the input's end.
};

}  // namespace kamerton::speech::ffmpeg
