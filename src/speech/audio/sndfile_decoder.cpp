#include <sndfile.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "base/error.h"
#include "speech/audio/decoder.h"

namespace kamerton::speech {
namespace {

constexpr int lowest_rate = 1000;
constexpr int highest_rate = 4'000'000;

/// A stream, as libsndfile's virtual file.
class VirtualFile {
 public:
  VirtualFile(AudioInput& input, Stream stream) : input_(input), stream_(std::move(stream)) {}

  /// Throws FileError.
  SNDFILE* open(SF_INFO& info) {
    SF_VIRTUAL_IO calls{
        .get_filelen = [](void* self) { return of(self).size(); },
        .seek = [](sf_count_t offset, int whence,
                   void* self) { return of(self).seek(offset, whence); },
        .read = [](void* bytes, sf_count_t count,
                   void* self) { return of(self).read(static_cast<char*>(bytes), count); },
        .tell = [](void* self) { return of(self).position_; }};
    // The library keeps the reason for a failure to open in a global.
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    SNDFILE* file = sf_open_virtual(&calls, SFM_READ, &info, this);
    if (file == nullptr) {
      throw_damaged(sf_strerror(nullptr));
    }
    return file;
  }

  [[noreturn]] void throw_damaged(std::string_view reason) const {
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    throw FileError("{} is a damaged or unusual {} file: {}", input_.name(), stream_.format,
                    reason.substr(0, reason.find_last_not_of(". ") + 1));
  }

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] bool failed() const { return failure_ != nullptr; }
  [[nodiscard]] std::optional<Stream> next_stream() const {
    return find_next_stream(input_, stream_, stream_.begin + position_);
  }

 private:
  static VirtualFile& of(void* self) { return *static_cast<VirtualFile*>(self); }

  [[nodiscard]] sf_count_t size() const {
    return static_cast<sf_count_t>(stream_.end - stream_.begin);
  }

  sf_count_t seek(sf_count_t offset, int whence) {
    const sf_count_t base = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? position_ : size();
    if (offset < -base || offset > SF_COUNT_MAX - base) {
      return -1;
    }
    return position_ = base + offset;
  }

  /// An exception must not pass through the library, so it is kept for later.
  sf_count_t read(char* bytes, sf_count_t count) noexcept {
    count = std::min(count, size() - position_);
    if (count <= 0) {
      return 0;
    }
    try {
      const std::size_t done =
          input_.read(stream_.begin + position_, {bytes, static_cast<std::size_t>(count)});
      if (position_ < std::ssize(stream_.header)) {
        stream_.header.copy(bytes, done, position_);
      }
      position_ += static_cast<sf_count_t>(done);
      return static_cast<sf_count_t>(done);
    } catch (...) {
      failure_ = std::current_exception();
      return 0;
    }
  }

  AudioInput& input_;
  Stream stream_;
  sf_count_t position_ = 0;
  std::exception_ptr failure_;
};

class SndfileDecoder final : public Decoder {
 public:
  SndfileDecoder(AudioInput& input, const Stream& stream)
      : name_(input.name()), bytes_(input, stream), file_(bytes_.open(info_), sf_close) {
    if (info_.samplerate < lowest_rate || info_.samplerate > highest_rate) {
      bytes_.throw_damaged(fmt::format("its rate is {} Hz, outside {} to {}", info_.samplerate,
                                       lowest_rate, highest_rate));
    }
  }

  [[nodiscard]] int rate() const override { return info_.samplerate; }

  [[nodiscard]] std::optional<std::int64_t> length() const override {
    constexpr sf_count_t longest = sf_count_t{1} << 40;
    const bool known = bytes_.stream().exact_length && info_.frames < longest;
    return known ? std::optional<std::int64_t>(info_.frames) : std::nullopt;
  }

  std::size_t read(std::span<float> samples) override {
    const int channels = info_.channels;
    frames_.resize(samples.size() * channels);
    sf_count_t count = 0;
    if (complaint_.empty()) {
      count = sf_readf_float(file_.get(), frames_.data(), std::ssize(samples));
      complaint_ = sf_error(file_.get()) != SF_ERR_NO_ERROR ? sf_strerror(file_.get()) : "";
    }
    if (count <= 0) {
      check_end();
      return 0;
    }
    for (sf_count_t index = 0; index < count; ++index) {
      const float* frame = &frames_[index * channels];
      samples[index] = std::accumulate(frame, frame + channels, 0.0F) / channels;
    }
    done_ += count;
    return count;
  }

  std::optional<Stream> next_stream() override { return bytes_.next_stream(); }

 private:
  void check_end() const {
    const double seconds = static_cast<double>(done_) / rate();
    if (!complaint_.empty() || bytes_.failed()) {
      bytes_.throw_damaged(fmt::format("after {:.1f} s, {}", seconds, complaint_));
    }
    // Lossy encoders round their lengths to whole frames, in different ways.
    constexpr double slack_seconds = 0.1;
    const double promised = static_cast<double>(length().value_or(0)) / rate();
    if (seconds + slack_seconds < promised) {
      throw FileError("{} is cut off or damaged: it holds {:.1f} s of the {:.1f} s in its header",
                      name_, seconds, promised);
    }
    if (bytes_.stream().cut_off) {
      throw FileError("{} is cut off after {:.1f} s", name_, seconds);
    }
  }

  std::string name_;
  SF_INFO info_{};
  VirtualFile bytes_;
  std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> file_;
  std::vector<float> frames_;
  sf_count_t done_ = 0;
  std::string complaint_;
};

}  // namespace

std::unique_ptr<Decoder> decode_with_sndfile(AudioInput& input, const Stream& stream) {
  return std::make_unique<SndfileDecoder>(input, stream);
}

}  // namespace kamerton::speech
