#pragma once

#include <optional>
#include <string>

#include "speech/audio/ffmpeg/demuxer.h"

namespace kamerton::speech::ffmpeg {

/// A track's frames, each with its place on the container's clock. It decodes past damage, and
/// counts what that has cost. Throws FileError.
class Decoder {
 public:
  struct Piece {
    double pause_seconds;  ///< Of silence before the frame.
    const AVFrame& frame;  ///< Valid until the next call.
  };

  /// The demuxer must outlive it.
  explicit Decoder(Demuxer& demuxer) : demuxer_(demuxer), origin_(demuxer.start_seconds()) {}

  /// Nothing at the end, after which it must not be called.
  std::optional<Piece> next();
  /// After the end: throws if sound is missing, and logs damage too slight to have cost a word.
  void check_whole();

 private:
  void open_codec();
  /// Gives the codec the next packet, or tells it of the end.
  void feed();
  void reject_packet(int status);
  void note_damage(const std::string& reason);
  Piece place_frame();
  double pause_before(double time);

  Demuxer& demuxer_;
  Owned<AVCodecContext> codec_;
  Owned<AVFrame> frame_ = own(av_frame_alloc());
  bool draining_ = false;
  double packet_seconds_ = 0;
  std::optional<double> origin_;  ///< The container's time at the first sample.
  double position_ = 0;           ///< The seconds given out, pauses included.

  struct Damage {
    std::string reason;
    double first_seconds;
    double last_seconds;
  };
  std::optional<Damage> damage_;
  double rejected_seconds_ = 0;  ///< In packets that the codec refused.
  double skipped_seconds_ = 0;   ///< In pauses that follow damage.
};

}  // namespace kamerton::speech::ffmpeg
