#include "media/vision/image_projector.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "media/matching.h"
#include "media/vision/patches.h"

namespace kamerton {
namespace {

/// The most that any publisher allows. With `most_patches`, it keeps a view's sizes within an int.
constexpr int most_span_tokens = 16384;
/// Memory is set aside for the largest image, so only the user can ask for more.
constexpr int most_default_tokens = 4096;
constexpr std::int64_t most_patches = 1 << 18;

class PreparedImage final : public PreparedMedia {
 public:
  PreparedImage(ImageViews cut, Patcher patcher, bool spans_have_columns)
      : cut_(std::move(cut)),
        patcher_(std::move(patcher)),
        spans_have_columns_(spans_have_columns) {}

  [[nodiscard]] MediaLayout layout() const override {
    MediaLayout layout{.closing = cut_.closing};
    for (const ImageViews::View& view : cut_.views) {
      const auto [columns, rows] = patcher_.tokens_in(view);
      layout.pieces.push_back({view.markup, columns * rows, spans_have_columns_ ? columns : 0});
    }
    return layout;
  }

  void fill(int piece, TowerInput& input) const override {
    const ImageViews::View& view = cut_.views.at(piece);
    patcher_.fill(cut_.copies[view.copy], view, input);
  }

 private:
  ImageViews cut_;
  Patcher patcher_;
  bool spans_have_columns_;
};

class ImageProjector final : public Projector {
 public:
  ImageProjector(Description description, Patcher patcher, ImageRules rules)
      : description_(std::move(description)),
        patcher_(std::move(patcher)),
        rules_(std::move(rules)) {}

  [[nodiscard]] const Description& description() const override { return description_; }

  [[nodiscard]] std::unique_ptr<PreparedMedia> prepare(std::span<const std::byte> file,
                                                       std::string_view name) const override {
    return std::make_unique<PreparedImage>(rules_.cut(decode_image(file, name)), patcher_,
                                           rules_.spans_have_columns);
  }

 private:
  Description description_;
  Patcher patcher_;
  ImageRules rules_;
};

std::array<float, 3> read_channels(const ModelReader& reader, std::string_view name, float above) {
  const std::vector<float> values = reader.metadata().get_array<float>(reader.key(name));
  const auto is_usable = [&](float value) { return std::isfinite(value) && value > above; };
  reader.require(values.size() == 3 && std::ranges::all_of(values, is_usable), name,
                 fmt::format("three numbers above {}", above));
  return {values[0], values[1], values[2]};
}

Patcher::Normalization read_normalization(const ModelReader& reader, bool centers) {
  Patcher::Normalization result{read_channels(reader, "image_mean", -1),
                                read_channels(reader, "image_std", 0)};
  for (std::size_t channel = 0; centers && channel < 3; ++channel) {
    result.deviation.at(channel) /= 2;
    result.mean.at(channel) += result.deviation.at(channel);
  }
  return result;
}

Token find_token(const VisionFile& file, std::string_view text) {
  const auto tokens = file.language_model().get_array<std::string_view>("tokenizer.ggml.tokens");
  const auto found = std::ranges::find(tokens, text);
  if (found == tokens.end()) {
    file.throw_mismatch(fmt::format("it needs the token {}, which that model lacks", text));
  }
  return static_cast<Token>(found - tokens.begin());
}

void complete_model(VisionFile& file, int most_rows, Model& model) {
  file.reader().check_all_used();
  model.program.validate();
  model.family = "clip";
  model.trained_context = most_rows;
  for (const Tensor& tensor : file.tensors()) {
    if (file.reader().has_tensor(tensor.name)) {
      model.parameters += tensor.elements();
      model.weight_bytes += tensor.bytes.size();
    }
  }
}

}  // namespace

VisionFile::VisionFile(const Metadata& metadata, std::span<const Tensor> tensors,
                       const Metadata& language_model, const ProjectorOptions& options)
    : reader_(metadata, tensors, "clip.vision", {}),
      tensors_(tensors),
      language_model_(language_model),
      options_(options) {
  require_same_width(reader_, language_model);
  // Any tower for sound.
  reader_.leave_out("a.");
  reader_.leave_out("mm.a.");
}

std::string VisionFile::text_key(std::string_view name) const {
  return fmt::format("{}.{}", language_model_.get<std::string_view>("general.architecture"), name);
}

TokenRange VisionFile::token_range(const VisionTower& tower, TokenRange usual) const {
  const auto stated = [&](std::string_view key, int fallback) {
    const int pixels = reader_.count_or_zero(key);
    const int area = tower.token_side() * tower.token_side();
    return pixels == 0 ? fallback : std::clamp(pixels / area, 1, most_default_tokens);
  };
  return with_user_limits(
      {stated("image_min_pixels", usual.least), stated("image_max_pixels", usual.most)});
}

TokenRange VisionFile::with_user_limits(TokenRange own) const {
  const auto [least, most] = options_;
  if (std::max(least, most) > most_span_tokens) {
    throw ArgumentError("an image cannot take {} tokens; choose at most {}", std::max(least, most),
                        most_span_tokens);
  }
  if (most > 0 && least > most) {
    throw ArgumentError("an image cannot take at least {} tokens and at most {}; change one limit",
                        least, most);
  }
  const int highest = most > 0 ? most : std::max(own.most, least);
  return {least > 0 ? least : std::min(own.least, highest), highest};
}

void VisionFile::require_span_of(int tokens) const {
  const TokenRange range = with_user_limits({tokens, tokens});
  if (range.least > tokens || range.most < tokens) {
    throw ArgumentError(
        "{} makes {} tokens of each view of an image; choose limits that allow so many, or none",
        reader_.metadata().source(), tokens);
  }
}

int VisionFile::square_side(const VisionTower& tower) const {
  const int side = reader_.count("image_size");
  reader_.require(
      side / tower.patch_side == tower.position_side && tower.position_side % tower.merge == 0,
      "image_size", "whole tokens, with a patch for each learnt position");
  return side;
}

void VisionFile::throw_mismatch(std::string_view reason) const {
  kamerton::throw_mismatch(reader_, language_model_, reason);
}

std::unique_ptr<Projector> make_image_projector(VisionFile& file, VisionTower tower,
                                                ImageRules rules) {
  const std::int64_t rows = std::int64_t{rules.most_tokens} * tower.merge * tower.merge;
  if (rows > most_patches) {
    throw UnsupportedError("{} would cut a view into {} patches, and the limit is {}",
                           file.reader().metadata().source(), rows, most_patches);
  }
  complete_model(file, static_cast<int>(rows), tower.model);
  find_token(file, rules.image_token);
  Patcher patcher(tower, rules.positions, read_normalization(file.reader(), rules.centers_pixels));
  const bool causal = rules.both_ways == MediaUse::BothWays::never;
  const MediaUse use{.width = tower.model.embedding_width(),
                     .later_layers = tower.later_layers,
                     .stand_in = find_token(file, rules.stand_in),
                     .both_ways = rules.both_ways,
                     .longest_span = causal ? 0 : rules.most_tokens};
  Projector::Description description{.placeholder = rules.placeholder,
                                     .use = use,
                                     .tower = std::move(tower.model),
                                     .most_rows = static_cast<int>(rows),
                                     .most_tokens = rules.most_tokens};
  return std::make_unique<ImageProjector>(std::move(description), std::move(patcher),
                                          std::move(rules));
}

}  // namespace kamerton
