#include "media/sound/lfm2_audio.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/storage.h"
#include "media/matching.h"
#include "media/sound/features.h"
#include "models/conformer.h"
#include "speech/audio/reader.h"
#include "speech/mel_spectrum.h"

namespace kamerton {
namespace {

/// Every token of a recording sees every other, so the tower holds them all at once.
constexpr int longest_seconds = 300;
constexpr int most_samples = longest_seconds * speech::sample_rate;
constexpr int most_sound_tokens = most_samples / speech::frame_samples / SubsampleOp::factor + 1;

std::vector<float> read_recording(std::span<const std::byte> file, std::string_view name) {
  constexpr std::size_t block = speech::sample_rate;
  std::vector<float> samples;
  try {
    const auto copy = Storage::adopt({file.begin(), file.end()});
    const std::string_view bytes(reinterpret_cast<const char*>(copy->bytes().data()), file.size());
    speech::AudioReader reader(speech::AudioInput::within(copy, bytes, std::string(name)));
    for (std::size_t count = block; count > 0 && samples.size() <= most_samples;) {
      const std::size_t known = samples.size();
      samples.resize(known + block);
      count = reader.read(std::span(samples).subspan(known));
      samples.resize(known + count);
    }
    reader.check_whole();
  } catch (const FileError& error) {
    throw ArgumentError("{}", error.what());
  }
  if (samples.size() > most_samples) {
    throw ArgumentError("{} is longer than {} seconds, the most that this model hears; cut it up",
                        name, longest_seconds);
  }
  return samples;
}

class PreparedRecording final : public PreparedMedia {
 public:
  /// `width` is the conformer's.
  PreparedRecording(std::vector<float> features, int bands, int width)
      : features_(std::move(features)), bands_(bands), width_(width) {}

  [[nodiscard]] MediaLayout layout() const override { return {{{.tokens = tokens()}}}; }

  void fill(int /*piece*/, TowerInput& input) const override {
    input.rows = tokens();
    input.places.clear();
    input.inputs.resize(3);
    fill_frames(input.inputs[0]);
    fill_sinusoids(input.inputs[1], input.inputs[2]);
  }

 private:
  [[nodiscard]] int frames() const { return static_cast<int>(features_.size() / bands_); }
  [[nodiscard]] int tokens() const { return divide_up(frames(), SubsampleOp::factor); }

  void fill_frames(std::vector<float>& rows) const {
    const std::size_t first_flag = SubsampleOp::frames * bands_;
    const std::size_t row_width = first_flag + SubsampleOp::flags;
    rows.assign(tokens() * row_width, 0);
    for (int token = 0; token < tokens(); ++token) {
      for (int own = 0; own < SubsampleOp::frames; ++own) {
        const int frame = token * SubsampleOp::factor + own - SubsampleOp::frames / 2;
        if (frame >= 0 && frame < frames()) {
          std::copy_n(&features_[frame * bands_], bands_, &rows[token * row_width + own * bands_]);
          rows[token * row_width + first_flag + own] = 1;
        }
      }
    }
  }

  /// Pairs of a sine and a cosine, of each distance and of its negative.
  void fill_sinusoids(std::vector<float>& behind, std::vector<float>& ahead) const {
    behind.resize(tokens() * width_);
    ahead.resize(behind.size());
    for (std::size_t column = 0; column < width_; column += 2) {
      const double rate = std::pow(1e4, -static_cast<double>(column) / static_cast<double>(width_));
      for (int distance = 0; distance < tokens(); ++distance) {
        const std::size_t index = distance * width_ + column;
        behind[index] = static_cast<float>(std::sin(distance * rate));
        ahead[index] = -behind[index];
        behind[index + 1] = ahead[index + 1] = static_cast<float>(std::cos(distance * rate));
      }
    }
  }

  std::vector<float> features_;
  std::size_t bands_;
  std::size_t width_;
};

class SoundProjector final : public Projector {
 public:
  explicit SoundProjector(ModelReader& reader)
      : description_{.kind = MediaKind::audio,
                     .use = {.width = reader.count("projection_dim")},
                     .tower = {.family = "clip", .program = build_conformer(reader)},
                     .most_rows = most_sound_tokens,
                     .most_tokens = most_sound_tokens},
        bands_(reader.count("num_mel_bins")),
        width_(reader.count("embedding_length")) {
    // Its rows stand in the prompt with no markup around them, so any text will do.
    description_.placeholder = "<|recording|>";
    reader.check_all_used();
    description_.tower.program.validate();
  }

  [[nodiscard]] const Description& description() const override { return description_; }

  [[nodiscard]] std::unique_ptr<PreparedMedia> prepare(std::span<const std::byte> file,
                                                       std::string_view name) const override {
    return std::make_unique<PreparedRecording>(
        conformer_features(read_recording(file, name), bands_), bands_, width_);
  }

 private:
  Description description_;
  int bands_;
  int width_;
};

}  // namespace

std::unique_ptr<Projector> open_lfm2_audio(const Metadata& metadata,
                                           std::span<const Tensor> tensors,
                                           const Metadata& language_model,
                                           const ProjectorOptions& /*options*/) {
  ModelReader reader(metadata, tensors, "clip.audio", {});
  require_same_width(reader, language_model);
  return std::make_unique<SoundProjector>(reader);
}

}  // namespace kamerton
