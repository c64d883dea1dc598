#include "media/vision/views.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kamerton {
namespace {

/// In pixels. A very thin image, whose short side has been raised to one token, has its long side
/// cut to keep within `most` tokens.
Size size_within(double columns, double rows, int token_side, int most) {
  double& shorter = columns < rows ? columns : rows;
  double& longer = columns < rows ? rows : columns;
  shorter = std::clamp(shorter, 1.0, std::floor(std::sqrt(most)));
  longer = std::clamp(longer, 1.0, std::floor(most / shorter));
  return {static_cast<int>(columns) * token_side, static_cast<int>(rows) * token_side};
}

}  // namespace

void ImageViews::add_whole(std::string markup, Image copy) {
  views.push_back({std::move(markup), copies.size(), 0, 0, {copy.width, copy.height}});
  copies.push_back(std::move(copy));
}

void ImageViews::add_tiles(Image copy, int side,
                           const std::function<std::string(int, int)>& markup) {
  for (int top = 0; top < copy.height; top += side) {
    for (int left = 0; left < copy.width; left += side) {
      views.push_back(
          {markup(top / side + 1, left / side + 1), copies.size(), left, top, {side, side}});
    }
  }
  copies.push_back(std::move(copy));
}

Image fitted(Image image, Size size, Filter filter) {
  if (size == Size{image.width, image.height}) {
    return image;
  }
  return resize(image, size, filter);
}

Size nearest_size(const Image& image, int token_side, TokenRange range, int shortest) {
  const double width = image.width;
  const double height = image.height;
  const double side = token_side;
  // Halves go to the even number.
  double columns = std::max<double>(std::nearbyint(width / side), shortest);
  double rows = std::max<double>(std::nearbyint(height / side), shortest);
  if (columns * rows > range.most) {
    const double divisor = std::sqrt(width * height / (range.most * side * side));
    columns = std::floor(width / divisor / side);
    rows = std::floor(height / divisor / side);
  } else if (columns * rows < range.least) {
    const double factor = std::sqrt(range.least * side * side / (width * height));
    columns = std::ceil(width * factor / side);
    rows = std::ceil(height * factor / side);
  }
  return size_within(columns, rows, token_side, range.most);
}

Size fullest_size(const Image& image, int token_side, int most_tokens) {
  const double width = image.width;
  const double height = image.height;
  const double side = token_side;
  const double factor = std::sqrt(most_tokens * side * side / (width * height));
  return size_within(std::floor(factor * width / side), std::floor(factor * height / side),
                     token_side, most_tokens);
}

}  // namespace kamerton
