#pragma once

#include <string_view>

#include "media/image.h"

/// A camera stores rows as its sensor reads them, and says with a number from 1 to 8 which way is
/// up. 1 needs no change.
namespace kamerton::image {

/// Takes EXIF data, with or without its "Exif" prefix. Faulty data gives 1, as it does in viewers.
int exif_orientation(std::string_view exif);

Image upright(Image stored, int orientation);

}  // namespace kamerton::image
