#include "media/image.h"

#include <algorithm>
#include <utility>

#include "media/image/container.h"
#include "media/image/module.h"
#include "media/image/orientation.h"
#include "speech/audio/module_loader.h"

namespace kamerton {
namespace {

Image on_white_canvas(Image frame, const image::Container& container) {
  if (frame.width == container.width && frame.height == container.height) {
    return frame;
  }
  const std::ptrdiff_t row_bytes = std::ptrdiff_t{3} * container.width;
  const std::ptrdiff_t frame_row_bytes = std::ptrdiff_t{3} * frame.width;
  Image canvas{container.width, container.height};
  canvas.rgb.assign(row_bytes * container.height, 255);
  for (int y = 0; y < frame.height; ++y) {
    std::copy_n(&frame.rgb[y * frame_row_bytes], frame_row_bytes,
                &canvas.rgb[(container.top + y) * row_bytes + std::ptrdiff_t{3} * container.left]);
  }
  return canvas;
}

}  // namespace

void load_image_decoders() {
  ffmpeg_module();
}

Image decode_image(std::span<const std::byte> file, std::string_view name) {
  const image::Container container =
      image::read_container({reinterpret_cast<const char*>(file.data()), file.size()}, name);
  Image frame;
  ffmpeg_module().function<decltype(kamerton_module_decode_frame)>("kamerton_module_decode_frame")(
      container.frame, name, frame);
  return image::upright(on_white_canvas(std::move(frame), container), container.orientation);
}

}  // namespace kamerton
