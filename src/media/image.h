#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace kamerton {

/// The largest image that is read, in pixels: in all, and along one side.
inline constexpr std::int64_t most_image_pixels = std::int64_t{8192} * 8192;
inline constexpr std::int64_t longest_image_side = 65535;

/// An upright, opaque picture.
struct Image {
  int width = 0;
  int height = 0;
  std::vector<std::uint8_t> rgb;  ///< [height][width][3]
};

/// Opens the module that `decode_image` needs, which takes longer than most images do. Throws
/// UnsupportedError if it is not installed, and DeviceError if it does not load.
void load_image_decoders();

/// Reads the contents of a JPEG, PNG, WebP or GIF file, which messages call `name`. It is turned as
/// its EXIF data says, and laid over white. Of an animation, this is the first frame. Throws
/// ArgumentError if it is in another format, is damaged, or has too many pixels.
Image decode_image(std::span<const std::byte> file, std::string_view name);

}  // namespace kamerton
