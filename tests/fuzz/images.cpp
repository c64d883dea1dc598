// Image files short of their pixels, and the base64 and long strings in which requests carry them.

#include <nlohmann/json.hpp>

#include "fuzz/target.h"
#include "media/image.h"
#include "media/image/container.h"
#include "server/base64.h"
#include "server/fields.h"

namespace kamerton::fuzz {
namespace {

bool check_image(std::string_view input) {
  image::Container container;
  if (!accepts<ArgumentError>([&] { container = image::read_container(input, "it"); })) {
    return false;
  }
  const image::CodedFrame& frame = container.frame;
  require(std::int64_t{container.width} * container.height <= most_image_pixels,
          "an image is within the limit");
  require(frame.width > 0 && container.left + frame.width <= container.width && frame.height > 0 &&
              container.top + frame.height <= container.height,
          "a frame lies on its canvas");
  require(container.orientation >= 1 && container.orientation <= 8, "an orientation is EXIF's");
  const image::Container again = image::read_container(frame.bytes, "its frame");
  require(again.frame.bytes == frame.bytes && again.width == frame.width &&
              again.height == frame.height && again.orientation == 1,
          "a frame is a file that has nothing more to drop");
  return true;
}

/// Their pixels are not real.
Inputs image_seeds() {
  using namespace std::string_literals;
  const std::string exif = "MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0\6\0\0"s;
  const std::string lossless = "VP8L\5\0\0\0/\2\x40\0\0\0"s;
  return {"\xFF\xD8\xFF\xE1\0\x1E"s + "Exif\0\0"s + exif +
              "\xFF\xC2\0\x08\x08\0\2\0\3\4\xFF\xDA\0\2a\xFF\0b\xFF\xD0\xFF\xFF\xD9more"s,
          "\x89PNG\r\n\x1A\n\0\0\0\x08IHDR\0\0\0\3\0\0\0\2sum.\0\0\0\x16"s + "eXIf" + exif +
              "sum.\0\0\0\1IDAT.sum.\0\0\0\0IENDsum."s,
          "RIFF\x12\0\0\0WEBP"s + lossless,
          "RIFF\x20\0\0\0WEBPALPH\1\0\0\0\0\0VP8 \x0A\0\0\0...\x9D\1*\3\0\2\0"s,
          "RIFF\x5A\0\0\0WEBPVP8X\x0A\0\0\0\0\0\0\0\x08\0\0\x08\0\0ANMF\x1E\0\0\0\1\0\0\2\0\0"s +
              std::string(10, '\0') + lossless + "EXIF\x16\0\0\0"s + exif,
          "GIF89a\3\0\2\0\x80\0\0rgbrgb!\xF9\1.\0,\0\0\0\0\3\0\2\0\0\2\2..\0;"s};
}

bool check_base64(std::string_view input) {
  std::string text = server::to_base64(input);
  require(server::decode_data("data:image/png;base64," + text) == input,
          "a file arrives as it was sent");
  text.erase(text.find_last_not_of('=') + 1);
  require(server::decode_data(text.insert(text.size() / 2, "\r\n")) == input,
          "padding and line breaks change nothing");
  return server::decode_data(input).has_value();
}

Inputs base64_seeds() {
  return {"data:;base64,aGk=", "/9j/4A==", "_9j-\n4A", ""};
}

/// Each "~" of the input stands for a long run of letters.
bool check_long_strings(std::string_view input) {
  std::string body;
  for (const char letter : input.substr(0, 1024)) {
    body += letter == '~' ? std::string(4096, 'x') : std::string(1, letter);
  }
  const auto expected = nlohmann::ordered_json::parse(body, nullptr, false);
  std::string parsed;
  const bool taken = accepts<ArgumentError>([&] { parsed = server::Field::parse(body).dump(); });
  // Only the server mends a lone surrogate.
  if (taken && (!expected.is_discarded() || body.find("\\u") == std::string::npos)) {
    require(parsed == expected.dump(), "a body reads as it does without the short cut");
  }
  return taken;
}

Inputs long_string_seeds() {
  return {R"({"a": "~1", "~" : ["~2", {"b": "\\", "c": "~\"~"}, "~é"], "a": "3~", "d": "\u0041"})"};
}

}  // namespace

const Target image_target{"image", check_image, image_seeds};
const Target base64_target{"base64", check_base64, base64_seeds};
const Target long_strings_target{"long_strings", check_long_strings, long_string_seeds};

}  // namespace kamerton::fuzz
