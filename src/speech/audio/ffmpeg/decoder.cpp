#include "speech/audio/ffmpeg/decoder.h"

#include <algorithm>
#include <cerrno>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "formats/diagnosis.h"

namespace kamerton::speech::ffmpeg {
namespace {

constexpr int lowest_rate = 1000;
constexpr int highest_rate = 4'000'000;

// All in seconds.
/// Timestamps waver by less than this where the sound is unbroken.
constexpr double shortest_pause = 0.1;
/// A longer step of a clock that may be reset is taken for a reset.
constexpr double longest_pause_in_broadcast = 10;
/// A pause that ends later than this comes from a broken timestamp.
constexpr double latest_resumption = 48 * 3600;
/// A pause that starts this soon after damage stands for sound that was lost to it.
constexpr double reach_of_damage = 2;
/// Browsers' recordings end inside a packet, and joined files lose one or two at each seam.
constexpr double harmless_loss = 0.3;
/// What a packet is taken to hold, at the least.
constexpr double shortest_packet = 0.02;

}  // namespace

std::optional<Decoder::Piece> Decoder::next() {
  while (true) {
    std::string complaint;
    const LogCapture capture(complaint);
    const int status = codec_ ? avcodec_receive_frame(codec_.get(), frame_.get()) : AVERROR(EAGAIN);
    if (status >= 0) {
      return place_frame();
    }
    if (draining_) {
      return std::nullopt;
    }
    if (status == AVERROR(EAGAIN)) {
      feed();
    } else {
      reject_packet(status);
    }
    if (!complaint.empty()) {
      note_damage(complaint);
    }
  }
}

void Decoder::check_whole() {
  demuxer_.check_whole(position_);
  if (!damage_) {
    return;
  }
  const double lost = std::max(rejected_seconds_, skipped_seconds_);
  if (lost > harmless_loss) {
    throw FileError(
        "{} is damaged at {:.1f} s, and {:.1f} s of its sound are lost: FFmpeg says {}; copy or "
        "download it again",
        demuxer_.name(), damage_->first_seconds, lost, quote(damage_->reason));
  }
  log::warning("{} may be damaged at {:.1f} s: FFmpeg says {}", demuxer_.name(),
               damage_->first_seconds, quote(damage_->reason));
}

void Decoder::open_codec() {
  const AVStream& track = demuxer_.track();
  const AVCodec* codec = avcodec_find_decoder(track.codecpar->codec_id);
  if (codec == nullptr) {
    throw FileError(
        "{} holds sound in the codec {}, which this FFmpeg cannot decode; save it as WAV",
        demuxer_.name(), avcodec_get_name(track.codecpar->codec_id));
  }
  codec_ = own(avcodec_alloc_context3(codec));
  codec_->pkt_timebase = track.time_base;
  int status = avcodec_parameters_to_context(codec_.get(), track.codecpar);
  if (status >= 0) {
    status = avcodec_open2(codec_.get(), codec, nullptr);
  }
  if (status < 0) {
    throw FileError(
        "{} is damaged: its header does not suit the codec {}; copy or download it again",
        demuxer_.name(), codec->name);
  }
}

void Decoder::feed() {
  const AVPacket* packet = demuxer_.next();
  const AVStream& track = demuxer_.track();
  if (packet == nullptr) {
    draining_ = true;
    if (codec_) {
      avcodec_send_packet(codec_.get(), nullptr);
    }
    return;
  }
  // Each link of an Ogg chain has a codec of its own.
  if (!codec_ || codec_->codec_id != track.codecpar->codec_id) {
    open_codec();
  }
  packet_seconds_ = to_seconds(packet->duration, track.time_base).value_or(0);
  if (const int status = avcodec_send_packet(codec_.get(), packet); status < 0) {
    reject_packet(status);
  }
}

void Decoder::reject_packet(int status) {
  if (status == AVERROR(ENOMEM)) {
    throw std::bad_alloc();
  }
  rejected_seconds_ += std::max(packet_seconds_, shortest_packet);
  note_damage(describe(status));
}

void Decoder::note_damage(const std::string& reason) {
  if (!damage_) {
    damage_ = {reason, position_, position_};
  }
  damage_->last_seconds = position_;
}

Decoder::Piece Decoder::place_frame() {
  const int rate = frame_->sample_rate;
  if (rate < lowest_rate || rate > highest_rate || frame_->ch_layout.nb_channels < 1) {
    throw FileError("{} is damaged: its rate is {} Hz, outside {} to {}", demuxer_.name(), rate,
                    lowest_rate, highest_rate);
  }
  const std::optional<double> time = to_seconds(frame_->pts, demuxer_.track().time_base);
  const double pause = time ? pause_before(*time) : 0;
  position_ += pause + static_cast<double>(frame_->nb_samples) / rate;
  return {pause, *frame_};
}

double Decoder::pause_before(double time) {
  origin_ = origin_.value_or(time - position_);
  const double pause = time - *origin_ - position_;
  const bool reset =
      demuxer_.clock_may_jump() && position_ > 0 && std::abs(pause) > longest_pause_in_broadcast;
  if (reset || position_ + pause > latest_resumption) {
    *origin_ += pause;
    return 0;
  }
  // Sound that comes early is kept whole, and follows what is already there.
  if (pause < shortest_pause) {
    return 0;
  }
  if (damage_ && position_ > 0 && position_ - damage_->last_seconds < reach_of_damage) {
    skipped_seconds_ += pause;
  }
  return pause;
}

}  // namespace kamerton::speech::ffmpeg
