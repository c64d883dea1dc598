#include "speech/audio/ffmpeg/demuxer.h"

#include <algorithm>
#include <cerrno>
#include <span>
#include <utility>
#include <vector>

extern "C" {
#include <libavutil/avstring.h>
}

#include "base/error.h"
#include "base/log.h"
#include "formats/diagnosis.h"

namespace kamerton::speech::ffmpeg {
namespace {

/// Containers that hold their own media. Playlists and scripts (hls, dash, concat) name other files
/// and addresses.
constexpr const char* containers =
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,tta,"
    "w64,wav,wv";

constexpr int buffer_bytes = 64 << 10;

/// The library would decode pictures to describe them, which is slow and of no use here.
std::string audio_decoders() {
  std::string names;
  void* position = nullptr;
  while (const AVCodec* codec = av_codec_iterate(&position)) {
    if (codec->type == AVMEDIA_TYPE_AUDIO && av_codec_is_decoder(codec) != 0) {
      names += fmt::format("{},", codec->name);
    }
  }
  return names;
}

bool is_audio(const AVStream* stream) {
  return stream->codecpar->codec_type == AVMEDIA_TYPE_AUDIO;
}

/// A broadcast may list tracks that it never fills, which then have no rate.
std::pair<bool, bool> merit(const AVStream* track) {
  return {track->codecpar->sample_rate > 0, (track->disposition & AV_DISPOSITION_DEFAULT) != 0};
}

}  // namespace

Demuxer::Demuxer(AudioInput input) : input_(std::move(input)) {
  // What it says of streams that are never decoded is no sign of damage.
  std::string ignored;
  const LogCapture capture(ignored);
  open_container();
  choose_track();
}

const AVPacket* Demuxer::next() {
  while (std::exchange(packet_waits_, false) || read_packet()) {
    if (packet_->stream_index == track_->index && packet_->size > 0) {
      return packet_.get();
    }
  }
  return nullptr;
}

void Demuxer::check_whole(double seconds) {
  rethrow_read_failure();
  if (status_ == AVERROR_PATCHWELCOME) {
    throw FileError(
        "{} changes its format after {:.1f} s, in a way that FFmpeg cannot follow; give each part "
        "in a file of its own",
        name(), seconds);
  }
  length_check_->finish(*track_, seconds);
  if (status_ < 0) {
    throw FileError("{} is damaged after {:.1f} s: FFmpeg says {}; copy or download it again",
                    name(), seconds, quote(describe(status_)));
  }
}

void Demuxer::open_bytes() {
  const auto read = [](void* demuxer, std::uint8_t* bytes, int count) noexcept {
    Demuxer& self = *static_cast<Demuxer*>(demuxer);
    try {
      const auto done = static_cast<int>(self.input_.read(
          self.position_, {reinterpret_cast<char*>(bytes), static_cast<std::size_t>(count)}));
      self.position_ += done;
      return done > 0 ? done : AVERROR_EOF;
    } catch (...) {
      self.read_failure_ = std::current_exception();
      return AVERROR(EIO);
    }
  };
  // The library turns every other kind of seek into one of these.
  const auto seek = [](void* demuxer, std::int64_t offset, int whence) noexcept -> std::int64_t {
    Demuxer& self = *static_cast<Demuxer*>(demuxer);
    if (whence == AVSEEK_SIZE) {
      return static_cast<std::int64_t>(*self.input_.size());
    }
    return whence == SEEK_SET && offset >= 0 ? self.position_ = offset : AVERROR(EINVAL);
  };
  auto* buffer = static_cast<unsigned char*>(av_malloc(buffer_bytes));
  AVIOContext* bytes = buffer == nullptr
                           ? nullptr
                           : avio_alloc_context(buffer, buffer_bytes, /*write_flag=*/0, this, read,
                                                nullptr, input_.size() ? +seek : nullptr);
  if (bytes == nullptr) {
    av_free(buffer);
  }
  bytes_ = own(bytes);
}

void Demuxer::open_container() {
  const std::string start = input_.peek(0, 16);
  if (start.empty()) {
    throw FileError("{} is empty", name());
  }
  if (!can_arrive_live(start)) {
    input_.spool();
  }
  open_bytes();
  const AVInputFormat* kind = nullptr;
  av_probe_input_buffer2(bytes_.get(), &kind, "", nullptr, 0, 0);
  rethrow_read_failure();
  if (kind == nullptr || av_match_list(kind->name, containers, ',') <= 0) {
    throw FileError(
        "{} is not a recording in a format that Kamerton reads: {}; give a file such as WAV, MP3 "
        "or MP4",
        name(),
        kind != nullptr ? fmt::format("FFmpeg takes it for {}", kind->name)
                        : "it starts with " + quote(start));
  }

  AVFormatContext* format = own(avformat_alloc_context()).release();
  format->pb = bytes_.get();
  format->io_open = [](AVFormatContext*, AVIOContext**, const char*, int, AVDictionary**) {
    return AVERROR(EPERM);
  };
  av_opt_set(format, "protocol_whitelist", "none", 0);
  av_opt_set(format, "format_whitelist", containers, 0);
  av_opt_set(format, "codec_whitelist", audio_decoders().c_str(), 0);
  std::string complaint;
  const LogCapture capture(complaint);
  // A failure frees the context.
  if (const int status = avformat_open_input(&format, "", kind, nullptr); status < 0) {
    rethrow_read_failure();
    throw FileError("{} is cut off, is damaged or is not a recording: FFmpeg says {}; {}", name(),
                    quote(complaint.empty() ? describe(status) : complaint),
                    av_match_list(kind->name, "aiff,w64", ',') > 0
                        ? "this format needs its length in its header, so have a program that "
                          "pipes it write WAV"
                        : "copy or download it again");
  }
  format_.reset(format);
  length_check_.emplace(input_, *format_, start.substr(0, 4));
}

void Demuxer::choose_track() {
  // It would read seconds ahead in a pipe, and a WAV file's header says all that is needed. If it
  // fails, the decoder may still find its parameters in the packets.
  if (input_.size()) {
    avformat_find_stream_info(format_.get(), nullptr);
  }
  const auto streams = [this] { return std::span(format_->streams, format_->nb_streams); };
  // Some containers name a stream only with its first packet.
  while (std::ranges::none_of(streams(), is_audio)) {
    packet_waits_ = (format_->ctx_flags & AVFMTCTX_NOHEADER) != 0 && read_packet();
    if (!packet_waits_) {
      rethrow_read_failure();
      throw FileError("{} has no audio track", name());
    }
  }
  std::vector<AVStream*> tracks;
  std::ranges::copy_if(streams(), std::back_inserter(tracks), is_audio);
  const auto best = std::ranges::max_element(tracks, {}, merit);
  track_ = *best;
  if (tracks.size() > 1) {
    log::info("{} has {} audio tracks, of which number {} is read", name(), tracks.size(),
              best - tracks.begin() + 1);
  }
  for (AVStream* stream : streams()) {
    if (stream != track_ && !length_check_->needs_every_stream()) {
      stream->discard = AVDISCARD_ALL;
    }
  }
}

bool Demuxer::read_packet() {
  if (ended_) {
    return false;
  }
  av_packet_unref(packet_.get());
  int status = 0;
  do {
    status = av_read_frame(format_.get(), packet_.get());
  } while (status == AVERROR(EAGAIN) && avio_feof(bytes_.get()) == 0);
  if (status < 0) {
    ended_ = true;
    // A packet that the input ends in fails in many ways, and the length check judges that.
    const bool ran_out = avio_feof(bytes_.get()) != 0 && status != AVERROR_PATCHWELCOME;
    status_ = status == AVERROR_EOF || ran_out ? 0 : status;
    return false;
  }
  ended_ = !length_check_->admit(*packet_);
  return true;
}

void Demuxer::rethrow_read_failure() const {
  if (read_failure_) {
    std::rethrow_exception(read_failure_);
  }
}

}  // namespace kamerton::speech::ffmpeg
