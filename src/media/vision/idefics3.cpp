// SmolVLM and Idefics3 scale an image's longer side to a set length, and stretch it to whole tiles.
// They see each tile, and then the whole image at a tile's size.

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/error.h"
#include "media/vision/image_projector.h"

namespace kamerton {
namespace {

constexpr std::string_view separator = "<fake_token_around_image>";

struct Idefics3Tiling {
  int tile = 0;
  int longest_side = 0;  ///< 0 for a model that takes no tiles.
  int most_views = 0;

  /// The shorter side is even.
  [[nodiscard]] static Size scaled(const Image& image, int length) {
    const double aspect = static_cast<double>(image.width) / image.height;
    const auto even = [](double side) { return std::max((static_cast<int>(side) + 1) / 2 * 2, 1); };
    return aspect >= 1 ? Size{length, even(length / aspect)} : Size{even(length * aspect), length};
  }

  [[nodiscard]] Size in_whole_tiles(Size size) const {
    const double aspect = static_cast<double>(size.width) / size.height;
    const auto whole = [&](double side) {
      return std::max((static_cast<int>(side) + tile - 1) / tile, 1) * tile;
    };
    return aspect >= 1 ? Size{whole(size.width), whole(whole(size.width) / aspect)}
                       : Size{whole(whole(size.height) * aspect), whole(size.height)};
  }

  /// The longer side, less any tiles that would exceed `most_views`.
  [[nodiscard]] int length_for(const Image& image) const {
    int length = longest_side;
    for (; length > tile; length = (length - 1) / tile * tile) {
      const Size size = in_whole_tiles(scaled(image, length));
      if (size.width / tile * (size.height / tile) < most_views) {
        break;
      }
    }
    return length;
  }

  ImageViews operator()(Image image) const {
    const Size square{tile, tile};
    if (longest_side > 0) {
      const Size size = scaled(image, length_for(image));
      image = fitted(fitted(std::move(image), size, Filter::lanczos), in_whole_tiles(size),
                     Filter::lanczos);
    }
    ImageViews cut{.closing = std::string(separator)};
    Image whole = resize(image, square, Filter::lanczos);
    const bool tiled = longest_side > 0 && Size{image.width, image.height} != square;
    if (tiled) {
      cut.add_tiles(std::move(image), tile, [](int row, int column) {
        return fmt::format("{}{}<row_{}_col_{}>", row > 1 && column == 1 ? "\n" : "", separator,
                           row, column);
      });
    }
    cut.add_whole(fmt::format("{}{}<global-img>", tiled ? "\n\n" : "", separator),
                  std::move(whole));
    return cut;
  }
};

}  // namespace

std::unique_ptr<Projector> open_idefics3(VisionFile& file) {
  constexpr std::string_view longest_key = "preproc_image_size";
  constexpr int longest_side = 4096;
  constexpr int most_tiles_across = 16;
  VisionTower tower = build_idefics3_tower(file.reader());
  Idefics3Tiling tiling{file.square_side(tower), file.reader().count_or_zero(longest_key)};
  file.reader().require_supported(
      tiling.longest_side <= longest_side && tiling.longest_side / tiling.tile <= most_tiles_across,
      longest_key);
  const int across = tower.position_side / tower.merge;
  const int tokens = across * across;
  file.require_span_of(tokens);
  const int limit = file.options().most_image_tokens;
  tiling.most_views = limit > 0 ? limit / tokens : INT32_MAX;
  return make_image_projector(
      file, std::move(tower),
      {.placeholder = "<image>", .image_token = "<image>", .most_tokens = tokens, .cut = tiling});
}

}  // namespace kamerton
