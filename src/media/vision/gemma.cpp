// Gemma 3 sees an image as a square. Gemma 4 keeps its shape, and scales it to a budget of tokens.

#include <utility>

#include "base/error.h"
#include "media/vision/image_projector.h"

namespace kamerton {
namespace {

using BothWays = MediaUse::BothWays;

/// Only our converter states whether an image's tokens see each other. Of the published models,
/// those with inputs for each layer are causal.
bool sees_both_ways(VisionFile& file) {
  const std::string key = file.text_key("embedding_length_per_layer_input");
  return file.reader().flag("text_sees_both_ways",
                            file.language_model().get<std::int64_t>(key, 0) == 0);
}

std::unique_ptr<Projector> open_gemma4_tower(VisionFile& file, VisionTower tower, bool unified) {
  const int budget = file.token_range(tower, {1, 280}).most;
  if (budget > tower.position_side / tower.merge) {
    throw UnsupportedError("{} has positions for images of up to {} tokens, not {}; allow no more",
                           file.reader().metadata().source(), tower.position_side / tower.merge,
                           budget);
  }
  const auto cut = [budget, side = tower.token_side()](Image image) {
    const Size size = fullest_size(image, side, budget);
    ImageViews views{.closing = "<image|>"};
    views.add_whole("<|image>", fitted(std::move(image), size, Filter::bicubic));
    return views;
  };
  const BothWays layers = unified ? BothWays::always : BothWays::windowed_layers;
  return make_image_projector(file, std::move(tower),
                              {.placeholder = "<|image|>",
                               .image_token = "<|image|>",
                               .stand_in = "<pad>",
                               .both_ways = sees_both_ways(file) ? layers : BothWays::never,
                               .most_tokens = budget,
                               .positions = ImageRules::Positions::by_axis,
                               .centers_pixels = !unified,
                               .cut = cut});
}

}  // namespace

std::unique_ptr<Projector> open_gemma3(VisionFile& file) {
  VisionTower tower = build_gemma3_tower(file.reader());
  const auto cut = [side = file.square_side(tower)](Image image) {
    ImageViews views{.closing = "<end_of_image>\n\n"};
    views.add_whole("\n\n<start_of_image>",
                    fitted(std::move(image), {side, side}, Filter::bilinear));
    return views;
  };
  const int across = tower.position_side / tower.merge;
  file.require_span_of(across * across);
  return make_image_projector(file, std::move(tower),
                              {.placeholder = "<start_of_image>",
                               .image_token = "<start_of_image>",
                               .both_ways = BothWays::always,
                               .most_tokens = across * across,
                               .cut = cut});
}

std::unique_ptr<Projector> open_gemma4(VisionFile& file) {
  return open_gemma4_tower(file, build_gemma4_tower(file.reader()), false);
}

std::unique_ptr<Projector> open_gemma4_unified(VisionFile& file) {
  return open_gemma4_tower(file, build_gemma4_unified_tower(file.reader()), true);
}

}  // namespace kamerton
