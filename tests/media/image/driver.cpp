// Usage: image_driver FILE...
// Decodes each file into FILE.ppm, and prints a line for each: empty, or why it was refused.

#include <fmt/format.h>

#include <fstream>
#include <iostream>

#include "base/error.h"
#include "base/storage.h"
#include "media/image.h"

int main(int count, char** arguments) try {
  using namespace kamerton;
  for (const std::string path : std::span(arguments, count).subspan(1)) {
    try {
      const Image image = decode_image(Storage::map(path)->bytes(), "the file");
      std::ofstream ppm(path + ".ppm", std::ios::binary);
      ppm << fmt::format("P6 {} {} 255\n", image.width, image.height);
      ppm.write(reinterpret_cast<const char*>(image.rgb.data()), std::ssize(image.rgb));
    } catch (const ArgumentError& error) {
      std::cout << error.what();
    }
    std::cout << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
