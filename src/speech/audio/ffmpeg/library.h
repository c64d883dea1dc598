#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <string>

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <libavutil/opt.h>
#include <libswresample/swresample.h>
}

/// FFmpeg's objects, errors and log, in C++ terms.
namespace kamerton::speech::ffmpeg {

struct Free {
  void operator()(AVCodecContext* codec) const { avcodec_free_context(&codec); }
  void operator()(AVFormatContext* format) const { avformat_close_input(&format); }
  void operator()(AVFrame* frame) const { av_frame_free(&frame); }
  void operator()(AVPacket* packet) const { av_packet_free(&packet); }
  void operator()(SwrContext* resampler) const { swr_free(&resampler); }
  void operator()(AVIOContext* io) const {
    av_free(io->buffer);
    avio_context_free(&io);
  }
};

template <typename Object>
using Owned = std::unique_ptr<Object, Free>;

/// Takes what an allocating function has returned.
template <typename Object>
Owned<Object> own(Object* object) {
  if (object == nullptr) {
    throw std::bad_alloc();
  }
  return Owned<Object>(object);
}

/// A timestamp or a duration, unless it is absent.
std::optional<double> to_seconds(std::int64_t time, AVRational unit = {1, AV_TIME_BASE});

/// The library's wording for a negative status.
std::string describe(int status);

/// While it lives, the errors that the library logs on this thread go to `complaint`, which keeps
/// the first, and its other lines go nowhere. A program's own use of FFmpeg still logs to stderr.
class LogCapture {
 public:
  explicit LogCapture(std::string& complaint);
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;
  ~LogCapture();

 private:
  std::string* outer_;
};

}  // namespace kamerton::speech::ffmpeg
