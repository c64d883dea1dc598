#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace kamerton {

/// An upright, opaque picture.
struct Image {
  int width = 0;
  int height = 0;
  std::vector<std::uint8_t> rgb;  ///< [height][width][3]
};

/// Reads the contents of a JPEG, PNG, WebP or GIF file, which messages call `name`. Throws
/// ArgumentError if it is damaged, or has too many pixels.
Image decode_image(std::span<const std::byte> file, std::string_view name);

}  // namespace kamerton
