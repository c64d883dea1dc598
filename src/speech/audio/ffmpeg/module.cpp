#include "speech/audio/module.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <utility>

#include "backends/module.h"
#include "base/build_id.h"
#include "base/error.h"
#include "speech/audio/ffmpeg/decoder.h"
#include "speech/audio/ffmpeg/downmix.h"

namespace kamerton::speech::ffmpeg {
namespace {

/// A recording's samples: demuxed, decoded and mixed down, with silence in its pauses.
class Samples final : public SampleSource {
 public:
  explicit Samples(AudioInput input) : demuxer_(std::move(input)), decoder_(demuxer_) {
    if (!fill()) {
      throw FileError("{} holds no audio, only a header", demuxer_.name());
    }
  }

  std::size_t read(std::span<float> samples) override {
    if (!fill()) {
      return 0;
    }
    if (taken_ == ready_.size()) {
      const std::size_t count = std::min<std::uint64_t>(samples.size(), silence_);
      std::ranges::fill(samples.first(count), 0.0F);
      silence_ -= count;
      return count;
    }
    const std::size_t count = std::min(samples.size(), ready_.size() - taken_);
    std::copy_n(&ready_[taken_], count, samples.data());
    taken_ += count;
    return count;
  }

  [[nodiscard]] std::optional<std::int64_t> length() const override {
    constexpr double most_samples = 0x1p40;
    const double count = demuxer_.seconds().value_or(0) * sample_rate;
    return count > 0 && count < most_samples ? std::optional(std::llround(count)) : std::nullopt;
  }

 private:
  /// False at the end. Damage is thrown only then, when all that precedes it has been read.
  bool fill() {
    while (taken_ == ready_.size() && silence_ == 0) {
      if (damage_) {
        std::rethrow_exception(damage_);
      }
      if (ended_) {
        return false;
      }
      ready_.clear();
      taken_ = 0;
      try {
        advance();
      } catch (const FileError&) {
        damage_ = std::current_exception();
        finish_downmix();
      }
    }
    return true;
  }

  void advance() {
    if (downmix_ && downmix_->has_block()) {
      downmix_->mix(ready_);
      return;
    }
    const std::optional<Decoder::Piece> piece = decoder_.next();
    if (!piece) {
      ended_ = true;
      finish_downmix();
      decoder_.check_whole();
      return;
    }
    if (!downmix_ || !downmix_->takes(piece->frame) || piece->pause_seconds > 0) {
      finish_downmix();
      downmix_.emplace(piece->frame);
      silence_ = std::llround(piece->pause_seconds * sample_rate);
    }
    if (!downmix_->add(piece->frame)) {
      throw FileError("{} is damaged: some of its samples are not numbers, or are huge",
                      demuxer_.name());
    }
  }

  void finish_downmix() {
    if (downmix_) {
      downmix_->finish(ready_);
      downmix_.reset();
    }
  }

  Demuxer demuxer_;
  Decoder decoder_;
  std::optional<Downmix> downmix_;
  // What is read next: `ready_` from `taken_` on, then `silence_` zeros.
  std::vector<float> ready_;
  std::size_t taken_ = 0;
  std::uint64_t silence_ = 0;
  bool ended_ = false;
  std::exception_ptr damage_;
};

}  // namespace
}  // namespace kamerton::speech::ffmpeg

const char* kamerton_module_build_id() {
  return kamerton::build_id();
}

void kamerton_module_open_audio(kamerton::speech::AudioInput input,
                                std::unique_ptr<kamerton::speech::SampleSource>& samples) {
  samples = std::make_unique<kamerton::speech::ffmpeg::Samples>(std::move(input));
}
