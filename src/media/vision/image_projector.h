#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "media/projector.h"
#include "media/vision/views.h"
#include "models/vision/towers.h"

namespace kamerton {

/// What `open_projector` is given, with a reader for the vision tower.
class VisionFile {
 public:
  VisionFile(const Metadata& metadata, std::span<const Tensor> tensors,
             const Metadata& language_model, const ProjectorOptions& options);

  [[nodiscard]] ModelReader& reader() { return reader_; }
  [[nodiscard]] std::span<const Tensor> tensors() const { return tensors_; }
  [[nodiscard]] const Metadata& language_model() const { return language_model_; }
  [[nodiscard]] const ProjectorOptions& options() const { return options_; }
  /// "block_count" becomes the language model's "llama.block_count".
  [[nodiscard]] std::string text_key(std::string_view name) const;

  /// The user's limits, or else the file's, or else the usual ones.
  [[nodiscard]] TokenRange token_range(const VisionTower& tower, TokenRange usual) const;
  /// For a projector whose spans all have that many tokens. Throws ArgumentError unless the user's
  /// limits allow one of them.
  void require_span_of(int tokens) const;
  /// The side of a square view that has one patch for each learnt position.
  [[nodiscard]] int square_side(const VisionTower& tower) const;
  /// Throws UnsupportedError, saying why the language model is not this projector's.
  [[noreturn]] void throw_mismatch(std::string_view reason) const;

 private:
  [[nodiscard]] TokenRange with_user_limits(TokenRange own) const;

  ModelReader reader_;
  std::span<const Tensor> tensors_;
  const Metadata& language_model_;
  ProjectorOptions options_;
};

/// How a family's images meet its tower and its prompts.
struct ImageRules {
  enum class Positions {
    antialiased,     ///< The square of learnt positions is resized to the patches.
    corner_aligned,  ///< Likewise.
    by_axis,         ///< A patch takes its column's and its row's.
  };

  std::string placeholder;  ///< As in Projector::Description.
  /// The token in the placeholder that stands for the image. The language model must have it.
  std::string_view image_token;
  std::string_view stand_in = image_token;  ///< As in MediaUse.
  MediaUse::BothWays both_ways = MediaUse::BothWays::never;
  bool spans_have_columns = false;
  int most_tokens = 0;  ///< Of a span.
  Positions positions = Positions::antialiased;
  bool centers_pixels = false;  ///< After the file's mean and deviation, x becomes 2x - 1.
  std::function<ImageViews(Image)> cut;
};

/// Checks the tower against the file and the language model.
std::unique_ptr<Projector> make_image_projector(VisionFile& file, VisionTower tower,
                                                ImageRules rules);

// One for each `clip.projector_type`.
std::unique_ptr<Projector> open_gemma3(VisionFile& file);
std::unique_ptr<Projector> open_gemma4(VisionFile& file);
std::unique_ptr<Projector> open_gemma4_unified(VisionFile& file);
std::unique_ptr<Projector> open_idefics3(VisionFile& file);
std::unique_ptr<Projector> open_lfm2_vl(VisionFile& file);
std::unique_ptr<Projector> open_qwen3_vl(VisionFile& file);

}  // namespace kamerton
