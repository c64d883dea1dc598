// A frame is converted a row at a time, so that every step but the last works in the first-level
// cache, on planar rows that the compiler vectorises.

#include "media/image/ffmpeg/colors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

extern "C" {
#include <libavutil/frame.h>
#include <libavutil/pixdesc.h>
}

namespace kamerton::image {
namespace {

using Byte = std::uint8_t;

/// One channel of a row.
struct Samples {
  const Byte* first = nullptr;
  std::ptrdiff_t step = 1;

  int operator[](std::ptrdiff_t x) const { return first[x * step]; }
};

/// BT.601, with 16 bits after the point.
struct YuvMatrix {
  int black;
  int luma;
  int red_from_v;
  int green_from_u;
  int green_from_v;
  int blue_from_u;
};

constexpr YuvMatrix full_range{0, 65536, 91881, -22554, -46802, 116130};
constexpr YuvMatrix studio_range{16, 76309, 104597, -25675, -53279, 132201};

Byte over_white(int color, int alpha) {
  return static_cast<Byte>((color * alpha + 255 * (255 - alpha) + 127) / 255);
}

void interleave(std::array<Samples, 3> rgb, std::optional<Samples> alpha, int width,
                Byte* __restrict pixel) {
  for (int x = 0; x < width; ++x, pixel += 3) {
    const int opacity = alpha ? (*alpha)[x] : 255;
    for (std::size_t channel = 0; channel < rgb.size(); ++channel) {
      const int color = rgb[channel][x];
      pixel[channel] = opacity == 255 ? static_cast<Byte>(color) : over_white(color, opacity);
    }
  }
}

/// In place.
template <const YuvMatrix& matrix>
void yuv_to_rgb(Byte* __restrict y_red, Byte* __restrict u_green, Byte* __restrict v_blue,
                int width) {
  const auto to_byte = [](int value) { return static_cast<Byte>(std::clamp(value >> 16, 0, 255)); };
  for (int x = 0; x < width; ++x) {
    const int luma = (y_red[x] - matrix.black) * matrix.luma + (1 << 15);
    const int u = u_green[x] - 128;
    const int v = v_blue[x] - 128;
    y_red[x] = to_byte(luma + matrix.red_from_v * v);
    u_green[x] = to_byte(luma + matrix.green_from_u * u + matrix.green_from_v * v);
    v_blue[x] = to_byte(luma + matrix.blue_from_u * u);
  }
}

class RowConverter {
 public:
  explicit RowConverter(const AVFrame& frame)
      : frame_(frame),
        layout_(*av_pix_fmt_desc_get(static_cast<AVPixelFormat>(frame.format))),
        chroma_(frame.width + 2) {
    for (std::vector<Byte>& plane : planes_) {
      plane.resize(frame.width + 1);
    }
  }

  void convert(int y, Byte* rgb) {
    if (frame_.format == AV_PIX_FMT_RGB24) {
      std::memcpy(rgb, samples(0, y).first, std::size_t{3} * frame_.width);
    } else if (has(AV_PIX_FMT_FLAG_PAL)) {
      look_up(y, rgb);
    } else if (has(AV_PIX_FMT_FLAG_ALPHA)) {
      interleave(colors(y), samples(layout_.nb_components - 1, y), frame_.width, rgb);
    } else {
      interleave(colors(y), std::nullopt, frame_.width, rgb);
    }
  }

 private:
  [[nodiscard]] bool has(std::uint64_t flag) const { return (layout_.flags & flag) != 0; }

  [[nodiscard]] Samples samples(int channel, std::ptrdiff_t y) const {
    const AVComponentDescriptor& component = layout_.comp[channel];
    const int high_byte = component.depth > 8 && !has(AV_PIX_FMT_FLAG_BE) ? 1 : 0;
    return {frame_.data[component.plane] + y * frame_.linesize[component.plane] + component.offset +
                high_byte,
            component.step};
  }

  std::array<Samples, 3> colors(int y) {
    if (has(AV_PIX_FMT_FLAG_RGB)) {
      return {samples(0, y), samples(1, y), samples(2, y)};
    }
    if (layout_.nb_components < 3) {
      const Samples grey = has(AV_PIX_FMT_FLAG_BITSTREAM) ? expand_bits(y) : samples(0, y);
      return {grey, grey, grey};
    }
    auto& [red, green, blue] = planes_;
    copy_luma(y, red.data());
    enlarge_chroma(1, y, green.data());
    enlarge_chroma(2, y, blue.data());
    const auto to_rgb =
        frame_.color_range == AVCOL_RANGE_JPEG ? yuv_to_rgb<full_range> : yuv_to_rgb<studio_range>;
    to_rgb(red.data(), green.data(), blue.data(), frame_.width);
    return {Samples{red.data()}, Samples{green.data()}, Samples{blue.data()}};
  }

  void look_up(int y, Byte* rgb) const {
    const Samples indices = samples(0, y);
    for (int x = 0; x < frame_.width; ++x) {
      std::uint32_t argb = 0;
      std::memcpy(&argb, frame_.data[1] + sizeof argb * indices[x], sizeof argb);
      for (const int shift : {16, 8, 0}) {
        *rgb++ = over_white(static_cast<Byte>(argb >> shift), static_cast<Byte>(argb >> 24));
      }
    }
  }

  Samples expand_bits(int y) {
    const Byte* bits = samples(0, y).first;
    for (int x = 0; x < frame_.width; ++x) {
      planes_[0][x] = ((bits[x / 8] << (x % 8)) & 0x80) == 0 ? 0 : 255;
    }
    return {planes_[0].data()};
  }

  void copy_luma(int y, Byte* __restrict row) const {
    const Samples luma = samples(0, y);
    for (int x = 0, width = frame_.width; x < width; ++x) {
      row[x] = static_cast<Byte>(luma[x]);
    }
  }

  /// A halved axis takes three parts of the nearest sample and one of the next. Others repeat.
  void enlarge_chroma(int channel, int y, Byte* __restrict row) {
    const int column_shift = layout_.log2_chroma_w;
    const int row_shift = layout_.log2_chroma_h;
    const int columns = ((frame_.width - 1) >> column_shift) + 1;
    const int last_row = (frame_.height - 1) >> row_shift;
    const int near_row = y >> row_shift;
    const int far_row =
        row_shift == 1 ? std::clamp(near_row + y % 2 * 2 - 1, 0, last_row) : near_row;
    const Samples near = samples(channel, near_row);
    const Samples far = samples(channel, far_row);
    std::uint16_t* __restrict sums = &chroma_[1];  // With each edge repeated beside it.
    for (int x = 0; x < columns; ++x) {
      sums[x] = static_cast<std::uint16_t>(3 * near[x] + far[x]);
    }
    if (column_shift != 1) {
      for (int x = 0, width = frame_.width; x < width; ++x) {
        row[x] = static_cast<Byte>((sums[x >> column_shift] + 2) / 4);
      }
      return;
    }
    sums[-1] = sums[0];
    sums[columns] = sums[columns - 1];
    // Halves are rounded up and down by turns, so that colours do not drift.
    const auto [even_bias, odd_bias] = row_shift == 1 ? std::pair(8, 7) : std::pair(4, 8);
    for (std::ptrdiff_t x = 0; x < columns; ++x) {
      row[2 * x] = static_cast<Byte>((3 * sums[x] + sums[x - 1] + even_bias) / 16);
      row[2 * x + 1] = static_cast<Byte>((3 * sums[x] + sums[x + 1] + odd_bias) / 16);
    }
  }

  const AVFrame& frame_;
  const AVPixFmtDescriptor& layout_;
  std::array<std::vector<Byte>, 3> planes_;
  std::vector<std::uint16_t> chroma_;
};

}  // namespace

Image to_opaque_rgb(const AVFrame& frame) {
  const std::size_t row_bytes = std::size_t{3} * frame.width;
  Image image{frame.width, frame.height, std::vector<Byte>(row_bytes * frame.height)};
  RowConverter converter(frame);
  for (int y = 0; y < frame.height; ++y) {
    converter.convert(y, &image.rgb[y * row_bytes]);
  }
  return image;
}

}  // namespace kamerton::image
