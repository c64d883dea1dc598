#include "speech/audio/ffmpeg/resampler.h"

#include "base/error.h"

namespace kamerton::speech::ffmpeg {
namespace {

/// Twice the default, which would let the band from 8 to 9 kHz fold back into speech.
constexpr int filter_taps = 64;

int check(int status) {
  if (status < 0) {
    throw ResourceError("cannot resample a recording: {}", describe(status));
  }
  return status;
}

}  // namespace

Resampler::Resampler(AVSampleFormat format, int from_rate, int to_rate) {
  AVChannelLayout mono{};
  av_channel_layout_default(&mono, 1);
  SwrContext* context = nullptr;
  check(swr_alloc_set_opts2(&context, &mono, AV_SAMPLE_FMT_FLT, to_rate, &mono, format, from_rate,
                            0, nullptr));
  context_ = own(context);
  check(av_opt_set_int(context, "filter_size", filter_taps, 0));
  check(swr_init(context));
}

void Resampler::convert(const void* samples, std::size_t count, std::vector<float>& output) {
  const int room = check(swr_get_out_samples(context_.get(), static_cast<int>(count)));
  if (room == 0) {
    return;
  }
  const std::size_t size = output.size();
  output.resize(size + room);
  auto* to = reinterpret_cast<std::uint8_t*>(&output[size]);
  const auto* from = static_cast<const std::uint8_t*>(samples);
  output.resize(size +
                check(swr_convert(context_.get(), &to, room, from != nullptr ? &from : nullptr,
                                  static_cast<int>(count))));
}

}  // namespace kamerton::speech::ffmpeg
