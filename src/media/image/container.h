#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace kamerton::image {

enum class Format { jpeg, png, webp, gif };

/// As in "a JPEG image".
constexpr std::string_view name_of(Format format) {
  switch (format) {
    case Format::jpeg:
      return "JPEG";
    case Format::png:
      return "PNG";
    case Format::webp:
      return "WebP";
    case Format::gif:
      return "GIF";
  }
  return {};
}

[[noreturn]] inline void fail_as_damaged(std::string_view name, Format format,
                                         std::string_view cause) {
  throw ArgumentError("{} is a damaged {} image: {}; save or send it again", name, name_of(format),
                      cause);
}

/// A still picture, as a file of its format with only the parts that give its pixels. So a decoder
/// never meets metadata, which may be faulty or inflate without bound in a good picture.
struct CodedFrame {
  Format format = Format::jpeg;
  int width = 0;
  int height = 0;
  std::string bytes;
};

/// What an image file says, short of its pixels.
struct Container {
  /// The canvas, which is within the limits of media/image.h.
  int width = 0;
  int height = 0;
  /// The first frame lies on the canvas, with its corner at `left` and `top`.
  CodedFrame frame;
  int left = 0;
  int top = 0;
  int orientation = 1;  ///< EXIF's, from 1 to 8.
};

/// By its first bytes. Nothing for any other format.
std::optional<Format> format_of(std::string_view file);

/// Throws ArgumentError, which calls the file `name`, if it is in another format, cut off,
/// malformed or too large.
Container read_container(std::string_view file, std::string_view name);

}  // namespace kamerton::image
