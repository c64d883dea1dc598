#include "media/image/orientation.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "media/image/numbers.h"

namespace kamerton::image {
namespace {

/// What makes a stored image upright: mirroring it, and then swapping its axes.
struct Turn {
  bool mirrors_columns;
  bool mirrors_rows;
  bool transposes;
};

constexpr std::array<Turn, 8> turns{{{false, false, false},
                                     {true, false, false},
                                     {true, true, false},
                                     {false, true, false},
                                     {false, false, true},
                                     {false, true, true},
                                     {true, true, true},
                                     {true, false, true}}};

}  // namespace

int exif_orientation(std::string_view exif) {
  constexpr std::string_view prefix("Exif\0\0", 6);
  constexpr std::uint32_t orientation_tag = 0x112;
  constexpr std::uint32_t long_type = 4;
  constexpr std::size_t entry_bytes = 12;

  const std::string_view tiff = exif.substr(exif.starts_with(prefix) ? prefix.size() : 0);
  const bool big_endian = tiff.starts_with("MM");
  const auto number = [&](std::size_t offset, std::size_t bytes) {
    return offset + bytes > tiff.size() ? 0 : to_number(tiff.substr(offset, bytes), big_endian);
  };
  if (!big_endian && !tiff.starts_with("II")) {
    return 1;
  }
  const std::size_t directory = number(4, 4);
  const std::size_t end = std::min(tiff.size(), directory + 2 + number(directory, 2) * entry_bytes);
  for (std::size_t entry = directory + 2; entry < end; entry += entry_bytes) {
    if (number(entry, 2) == orientation_tag) {
      const std::uint32_t value = number(entry + 8, number(entry + 2, 2) == long_type ? 4 : 2);
      return value >= 1 && value <= turns.size() ? static_cast<int>(value) : 1;
    }
  }
  return 1;
}

Image upright(Image stored, int orientation) {
  if (orientation == 1) {
    return stored;
  }
  const Turn& turn = turns.at(orientation - 1);
  // The bytes to the stored pixel that follows along an upright row, and down a column.
  const std::ptrdiff_t row_bytes = std::ptrdiff_t{3} * stored.width;
  std::ptrdiff_t along = turn.mirrors_columns ? -3 : 3;
  std::ptrdiff_t down = turn.mirrors_rows ? -row_bytes : row_bytes;
  const std::uint8_t* corner = stored.rgb.data() + (turn.mirrors_columns ? row_bytes - 3 : 0) +
                               (turn.mirrors_rows ? row_bytes * (stored.height - 1) : 0);
  Image image{stored.width, stored.height, std::vector<std::uint8_t>(stored.rgb.size())};
  if (turn.transposes) {
    std::swap(along, down);
    std::swap(image.width, image.height);
  }
  // A strip of columns at a time, so that the stored rows that it crosses stay in the cache.
  const int strip = turn.transposes ? 64 : image.width;
  for (int left = 0; left < image.width; left += strip) {
    const int right = std::min(left + strip, image.width);
    for (std::ptrdiff_t y = 0; y < image.height; ++y) {
      std::uint8_t* row = &image.rgb[3 * y * image.width];
      for (std::ptrdiff_t x = left; x < right; ++x) {
        std::memcpy(row + 3 * x, corner + y * down + x * along, 3);
      }
    }
  }
  return image;
}

}  // namespace kamerton::image
