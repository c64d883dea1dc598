#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "media/image.h"
#include "media/resize.h"

namespace kamerton {

/// An image as a tower sees it: some resized copies, and the *views* of them that become spans.
struct ImageViews {
  struct View {
    std::string markup;    ///< What precedes its span.
    std::size_t copy = 0;  ///< An index into `copies`.
    int left = 0;
    int top = 0;
    Size size;
  };

  std::vector<Image> copies;
  std::vector<View> views;
  std::string closing;

  /// Adds a copy that is one view.
  void add_whole(std::string markup, Image copy);
  /// Adds a copy that is cut into squares. `markup` is given their rows and columns, from 1.
  void add_tiles(Image copy, int side, const std::function<std::string(int, int)>& markup);
};

/// As `resize`, but an image of the right size is not copied.
Image fitted(Image image, Size size, Filter filter);

/// How many tokens an image may become.
struct TokenRange {
  int least = 0;
  int most = 0;
};

/// Qwen's rule, which LFM2-VL shares. Each side is rounded to whole tokens, and to at least
/// `shortest` of them. If their number is then out of range, the image is scaled to the nearer
/// limit.
Size nearest_size(const Image& image, int token_side, TokenRange range, int shortest);

/// Gemma 4's rule: the largest size in whole tokens, with about the image's shape.
Size fullest_size(const Image& image, int token_side, int most_tokens);

}  // namespace kamerton
