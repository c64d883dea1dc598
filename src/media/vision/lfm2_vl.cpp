// LFM2-VL sees a small image whole, near its own size. It stretches a large one to a grid of tiles,
// and sees those before the whole.

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "media/vision/image_projector.h"

namespace kamerton {
namespace {

struct Lfm2Tiling {
  Filter filter = Filter::bilinear;
  int patch_side = 0;
  int token_side = 0;
  TokenRange range;
  int tile = 0;
  int least_tiles = 0;
  int most_tiles = 0;
  double tolerance = 0;  ///< An image is large past this many times `range.most`.

  /// A tile's tokens on a side.
  [[nodiscard]] int across() const { return tile / token_side; }

  [[nodiscard]] bool is_large(const Image& image) const {
    const auto rounded = [&](double side) {
      return std::max<double>(std::nearbyint(side / token_side) * token_side, patch_side);
    };
    return most_tiles > 1 && rounded(image.width) * rounded(image.height) >
                                 tolerance * range.most * token_side * token_side;
  }

  /// In tiles, the grid with the nearest shape. Of equals, it is the largest that the image half
  /// fills.
  [[nodiscard]] Size grid_for(const Image& image) const {
    const double aspect = static_cast<double>(image.width) / image.height;
    const double area = static_cast<double>(image.width) * image.height;
    Size best;
    double least_error = std::numeric_limits<double>::infinity();
    for (int count = least_tiles; count <= most_tiles; ++count) {
      for (int columns = 1; columns <= count; ++columns) {
        const int rows = count / columns;
        const double error = std::abs(aspect - static_cast<double>(columns) / rows);
        const bool fills = area > 0.5 * count * tile * tile;
        if (count % columns == 0 && (error < least_error || (error == least_error && fills))) {
          best = {columns, rows};
          least_error = error;
        }
      }
    }
    return best;
  }

  ImageViews operator()(Image image) const {
    ImageViews cut{.closing = "<|image_end|>"};
    Size whole = nearest_size(image, token_side, range, 1);
    const auto [columns, rows] = is_large(image) ? grid_for(image) : Size{};
    if (columns * rows > 1) {
      cut.add_tiles(
          resize(image, {columns * tile, rows * tile}, filter), tile,
          [](int row, int column) { return fmt::format("<|img_row_{}_col_{}|>", row, column); });
    } else if (columns == 1) {
      whole = {tile, tile};
    }
    cut.add_whole(cut.views.empty() ? "" : "<|img_thumbnail|>",
                  fitted(std::move(image), whole, filter));
    cut.views.front().markup.insert(0, "<|image_start|>");
    return cut;
  }
};

Filter read_filter(const ModelReader& reader) {
  constexpr std::string_view key = "image_resize_algo";
  const auto name = reader.metadata().get<std::string_view>(reader.key(key), "bilinear");
  reader.require_supported(name == "bilinear" || name == "bicubic" || name == "lanczos", key);
  return name == "bilinear"  ? Filter::bilinear
         : name == "bicubic" ? Filter::bicubic
                             : Filter::lanczos;
}

Lfm2Tiling read_tiling(VisionFile& file, const VisionTower& tower) {
  constexpr int longest_tile = 1024;
  constexpr int most_tiles = 64;
  const ModelReader& reader = file.reader();
  const Lfm2Tiling tiling{.filter = read_filter(reader),
                          .patch_side = tower.patch_side,
                          .token_side = tower.token_side(),
                          .range = file.token_range(tower, {64, 256}),
                          .tile = reader.count("preproc_tile_size", 512),
                          .least_tiles = reader.count("preproc_min_tiles", 2),
                          .most_tiles = reader.count("preproc_max_tiles", 10),
                          .tolerance = reader.number("preproc_max_pixels_tolerance", 2)};
  reader.require_supported(tiling.tile <= longest_tile, "preproc_tile_size");
  reader.require_supported(tiling.most_tiles <= most_tiles, "preproc_max_tiles");
  reader.require(tiling.least_tiles <= tiling.most_tiles, "preproc_min_tiles",
                 "at most preproc_max_tiles");
  reader.require(tiling.tile % tiling.token_side == 0, "preproc_tile_size", "whole tokens");
  return tiling;
}

/// Fewer patches on a side blend more of the learnt positions. A view may be one token thin, but
/// its longer side is at least a tile's, or that of a square with the least tokens.
int most_taps(const Lfm2Tiling& tiling, const VisionTower& tower) {
  const auto taps = [&](int tokens) {
    return antialiased_taps(Filter::bilinear, tower.position_side, tokens * tower.merge);
  };
  return taps(1) * taps(std::min(static_cast<int>(std::sqrt(tiling.range.least)), tiling.across()));
}

}  // namespace

std::unique_ptr<Projector> open_lfm2_vl(VisionFile& file) {
  Lfm2Tiling tiling;
  VisionTower tower = build_lfm2_tower(file.reader(), [&](const VisionTower& geometry) {
    tiling = read_tiling(file, geometry);
    return most_taps(tiling, geometry);
  });
  const int tile_tokens = tiling.most_tiles > 1 ? tiling.across() * tiling.across() : 0;
  return make_image_projector(file, std::move(tower),
                              {.placeholder = "<image>",
                               .image_token = "<image>",
                               .most_tokens = std::max(tiling.range.most, tile_tokens),
                               .cut = tiling});
}

}  // namespace kamerton
