// Qwen sees an image whole, near its own size.

#include <fmt/format.h>

#include <utility>

#include "media/vision/image_projector.h"

namespace kamerton {
namespace {

void check_qwen_model(const VisionFile& file, const VisionTower& tower) {
  const Metadata& model = file.language_model();
  if (const std::string key = file.text_key("rope.dimension_sections"); !model.contains(key)) {
    file.throw_mismatch(fmt::format("it needs {}, which that model lacks", key));
  }
  if (const auto layers = model.get<std::int64_t>(file.text_key("n_deepstack_layers"), 0);
      layers != tower.later_layers) {
    file.throw_mismatch(fmt::format("it has {} deepstack layers, and that model has {}",
                                    tower.later_layers, layers));
  }
}

}  // namespace

std::unique_ptr<Projector> open_qwen3_vl(VisionFile& file) {
  VisionTower tower = build_qwen3_vl_tower(file.reader());
  check_qwen_model(file, tower);
  const int side = tower.token_side();
  const TokenRange range = file.token_range(tower, {8, 4096});
  const auto cut = [=](Image image) {
    const Size size = nearest_size(image, side, range, 0);
    ImageViews views{.closing = "<|vision_end|>"};
    views.add_whole("<|vision_start|>", fitted(std::move(image), size, Filter::bicubic));
    return views;
  };
  return make_image_projector(file, std::move(tower),
                              {.placeholder = "<|vision_start|><|image_pad|><|vision_end|>",
                               .image_token = "<|image_pad|>",
                               .spans_have_columns = true,
                               .most_tokens = range.most,
                               .positions = ImageRules::Positions::corner_aligned,
                               .cut = cut});
}

}  // namespace kamerton
