#include "media/image/module.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "media/image/ffmpeg/colors.h"
#include "speech/audio/ffmpeg/library.h"

namespace kamerton::image {
namespace {

using speech::ffmpeg::own;
using speech::ffmpeg::Owned;

/// No other decoder is reached through an image.
AVCodecID codec_of(Format format) {
  switch (format) {
    case Format::jpeg:
      return AV_CODEC_ID_MJPEG;
    case Format::png:
      return AV_CODEC_ID_PNG;
    case Format::webp:
      return AV_CODEC_ID_WEBP;
    case Format::gif:
      return AV_CODEC_ID_GIF;
  }
  return AV_CODEC_ID_NONE;
}

Owned<AVCodecContext> open_decoder(const CodedFrame& coded) {
  constexpr std::int64_t alignment = 128;  // The library counts its padding as pixels.
  const AVCodec* codec = avcodec_find_decoder(codec_of(coded.format));
  Owned<AVCodecContext> decoder = own(avcodec_alloc_context3(codec));
  decoder->max_pixels = (coded.width + alignment) * (coded.height + alignment);
  decoder->err_recognition = AV_EF_CRCCHECK | AV_EF_EXPLODE;
  decoder->flags |= AV_CODEC_FLAG_BITEXACT;  // The same pixels on every CPU.
  if (codec == nullptr || avcodec_open2(decoder.get(), codec, nullptr) < 0) {
    throw UnsupportedError("the installed FFmpeg has no decoder for {}; use another format",
                           name_of(coded.format));
  }
  return decoder;
}

Owned<AVPacket> packet_of(std::string_view bytes) {
  Owned<AVPacket> packet = own(av_packet_alloc());
  if (bytes.size() > std::numeric_limits<int>::max() ||
      av_new_packet(packet.get(), static_cast<int>(bytes.size())) < 0) {
    throw std::bad_alloc();
  }
  std::ranges::copy(bytes, reinterpret_cast<char*>(packet->data));
  return packet;
}

Image decode_frame(const CodedFrame& coded, std::string_view name) {
  // Some decoders only log a fault, and leave a part of the picture blank.
  std::string complaint;
  const speech::ffmpeg::LogCapture capture(complaint);
  const Owned<AVCodecContext> decoder = open_decoder(coded);
  const Owned<AVFrame> frame = own(av_frame_alloc());
  int status = avcodec_send_packet(decoder.get(), packet_of(coded.bytes).get());
  if (status >= 0) {
    status = avcodec_receive_frame(decoder.get(), frame.get());
  }
  if (status < 0 || !complaint.empty()) {
    fail_as_damaged(name, coded.format,
                    complaint.empty() ? speech::ffmpeg::describe(status) : complaint);
  }
  if (frame->width != coded.width || frame->height != coded.height) {
    fail_as_damaged(name, coded.format, "it has two sizes");
  }
  return to_opaque_rgb(*frame);
}

}  // namespace
}  // namespace kamerton::image

void kamerton_module_decode_frame(const kamerton::image::CodedFrame& frame, std::string_view name,
                                  kamerton::Image& image) {
  image = kamerton::image::decode_frame(frame, name);
}
