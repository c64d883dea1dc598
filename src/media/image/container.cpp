#include "media/image/container.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "media/image.h"
#include "media/image/numbers.h"
#include "media/image/orientation.h"

namespace kamerton::image {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view png_signature = "\x89PNG\r\n\x1A\n";

/// Takes bytes from the front of a file, or of a part of one, and words what is wrong with it.
class Cursor {
 public:
  Cursor(std::string_view bytes, std::string_view name, Format format)
      : rest_(bytes), name_(name), format_(format) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }
  [[nodiscard]] std::string_view name() const { return name_; }

  std::string_view take(std::size_t count) {
    if (count > rest_.size()) {
      if (is_part_) {
        fail("one of its parts is too short");
      }
      throw ArgumentError("{} is a {} image that is cut off; save or send it again", name_,
                          name_of(format_));
    }
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  Cursor take_part(std::size_t count) {
    Cursor part(take(count), name_, format_);
    part.is_part_ = true;
    return part;
  }

  std::uint32_t big_endian(std::size_t bytes) { return to_number(take(bytes), true); }
  std::uint32_t little_endian(std::size_t bytes) { return to_number(take(bytes), false); }
  std::uint32_t byte() { return big_endian(1); }

  /// What has been taken since `rest` was `earlier`.
  [[nodiscard]] std::string_view since(std::string_view earlier) const {
    return earlier.substr(0, earlier.size() - rest_.size());
  }

  [[noreturn]] void fail(std::string_view cause) const { fail_as_damaged(name_, format_, cause); }

  [[nodiscard]] std::pair<int, int> checked_size(std::int64_t width, std::int64_t height) const {
    if (width == 0 || height == 0) {
      fail("it has no pixels");
    }
    if (std::max(width, height) > longest_image_side || width * height > most_image_pixels) {
      throw ArgumentError(
          "{} has {} x {} pixels, and the limit is {} in all and {} on a side; scale it down",
          name_, width, height, most_image_pixels, longest_image_side);
    }
    return {static_cast<int>(width), static_cast<int>(height)};
  }

 private:
  std::string_view rest_;
  std::string_view name_;
  Format format_;
  bool is_part_ = false;
};

/// One whose frame fills its canvas.
Container whole_canvas(Format format, std::pair<int, int> size, std::string bytes,
                       int orientation) {
  const auto [width, height] = size;
  return {.width = width,
          .height = height,
          .frame = {format, width, height, std::move(bytes)},
          .orientation = orientation};
}

namespace jpeg {

constexpr std::uint32_t baseline = 0xC0;
constexpr std::uint32_t progressive = 0xC2;
constexpr std::uint32_t huffman_tables = 0xC4;
constexpr std::uint32_t last_frame_type = 0xCF;
constexpr std::uint32_t first_restart = 0xD0;
constexpr std::uint32_t last_restart = 0xD7;
constexpr std::uint32_t end_of_image = 0xD9;
constexpr std::uint32_t start_of_scan = 0xDA;
constexpr std::uint32_t quantizers = 0xDB;
constexpr std::uint32_t restart_interval = 0xDD;
constexpr std::uint32_t exif = 0xE1;
constexpr std::uint32_t adobe = 0xEE;

/// Each costs a pass over the picture, however short it is. Encoders write about ten.
constexpr int most_scans = 100;

/// Says that channels are stored as they are, which is how four of them are read by default.
constexpr std::string_view untransformed =
    "\xFF\xEE\0\x0E"
    "Adobe\0\x64\0\0\0\0\0"sv;

/// Takes all up to the next marker, restarts aside.
std::string_view take_coded_data(Cursor& file) {
  const std::string_view rest = file.rest();
  std::size_t at = rest.find('\xFF');
  for (; at < rest.size() - 1 && !rest.empty(); at = rest.find('\xFF', at + 1)) {
    const auto next = static_cast<unsigned char>(rest[at + 1]);
    if (next != 0 && next != 0xFF && (next < first_restart || next > last_restart)) {
      break;
    }
  }
  return file.take(at);
}

/// Gathers a file's segments.
class Reader {
 public:
  explicit Reader(Cursor file) : file_(file), kept_(file_.take(2)) {}

  Container read() && {
    kept_.reserve(file_.rest().size());
    take_coded_data(file_);
    while (read_segment()) {
    }
    if (scans_ == 0) {
      file_.fail("it has no picture");
    }
    if (channels_ == 4 && !has_transform_) {
      kept_.insert(2, untransformed);
    }
    return whole_canvas(Format::jpeg, size_, std::move(kept_), orientation_.value_or(1));
  }

 private:
  /// False at the end of the picture, which more data may follow.
  bool read_segment() {
    const std::string_view start = file_.rest();
    const std::uint32_t marker = file_.big_endian(2) & 0xFF;
    if (marker == end_of_image) {
      kept_ += file_.since(start);
      return false;
    }
    const std::uint32_t length = file_.big_endian(2);
    if (note(marker, file_.take_part(std::max(length, 2U) - 2))) {
      kept_ += file_.since(start);
    }
    const std::string_view data = take_coded_data(file_);
    kept_ += marker == start_of_scan ? data : "";
    return true;
  }

  /// Returns whether the decoder needs it.
  bool note(std::uint32_t marker, Cursor segment) {
    if (marker >= baseline && marker <= last_frame_type && marker != huffman_tables) {
      note_frame(marker, segment);
      return true;
    }
    if (marker == start_of_scan && (channels_ == 0 || ++scans_ > most_scans)) {
      file_.fail(channels_ == 0 ? "it has no size"
                                : fmt::format("it has over {} scans", most_scans));
    }
    if (marker == exif && !orientation_ && segment.rest().starts_with("Exif")) {
      orientation_ = exif_orientation(segment.rest());
    }
    if (marker == adobe && segment.rest().starts_with("Adobe")) {
      has_transform_ = true;
      return true;
    }
    return marker == huffman_tables || marker == start_of_scan || marker == quantizers ||
           marker == restart_interval;
  }

  void note_frame(std::uint32_t marker, Cursor& segment) {
    if (marker > progressive) {
      throw ArgumentError(
          "{} is a lossless, hierarchical or arithmetic-coded JPEG, which is not read; save it as "
          "an ordinary JPEG or a PNG",
          file_.name());
    }
    if (channels_ != 0) {
      file_.fail("it has two sizes");
    }
    segment.take(1);
    const std::uint32_t height = segment.big_endian(2);
    size_ = file_.checked_size(segment.big_endian(2), height);
    channels_ = segment.byte();
  }

  Cursor file_;
  std::string kept_;
  std::pair<int, int> size_;
  std::uint32_t channels_ = 0;
  int scans_ = 0;
  bool has_transform_ = false;
  std::optional<int> orientation_;
};

}  // namespace jpeg

Container read_png(Cursor file) {
  std::string kept(file.take(png_signature.size()));
  kept.reserve(file.rest().size() + kept.size());
  std::pair<int, int> size;
  int orientation = 1;
  for (std::string_view type; type != "IEND";) {
    const std::string_view start = file.rest();
    const std::uint32_t length = file.big_endian(4);
    type = file.take(4);
    Cursor chunk = file.take_part(length);
    file.take(4);  // The decoder tests the checksum.
    if ((type == "IHDR") != (size.first == 0)) {
      file.fail("it does not start with its one header");
    }
    if (type == "IHDR") {
      const std::uint32_t width = chunk.big_endian(4);
      size = file.checked_size(width, chunk.big_endian(4));
    } else if (type == "eXIf") {
      orientation = exif_orientation(chunk.rest());
    }
    if (type == "IHDR" || type == "PLTE" || type == "tRNS" || type == "IDAT" || type == "IEND") {
      kept += file.since(start);
    }
  }
  return whole_canvas(Format::png, size, std::move(kept), orientation);
}

namespace webp {

struct Chunk {
  std::string_view type;
  Cursor content;
};

Chunk take_chunk(Cursor& list) {
  const std::string_view type = list.take(4);
  const std::uint32_t length = list.little_endian(4);
  const Cursor content = list.take_part(length);
  list.take(std::min<std::size_t>(length % 2, list.rest().size()));
  return {type, content};
}

void append_chunk(std::string& list, std::string_view type, std::string_view content) {
  list += type;
  for (int shift = 0; shift < 32; shift += 8) {
    list += static_cast<char>(content.size() >> shift);
  }
  list.append(content).append(content.size() % 2, '\0');
}

std::pair<int, int> bitstream_size(Chunk chunk) {
  constexpr std::uint32_t side_mask = 0x3FFF;
  const bool lossless = chunk.type == "VP8L";
  chunk.content.take(lossless ? 1 : 6);
  const std::uint32_t sides = chunk.content.little_endian(4);
  return lossless
             ? chunk.content.checked_size((sides & side_mask) + 1, ((sides >> 14) & side_mask) + 1)
             : chunk.content.checked_size(sides & side_mask, (sides >> 16) & side_mask);
}

/// The first picture in a list of chunks, with its alpha.
CodedFrame read_frame(Cursor list) {
  std::string form = "WEBP";
  while (!list.rest().empty()) {
    const Chunk chunk = take_chunk(list);
    const bool is_picture = chunk.type == "VP8 " || chunk.type == "VP8L";
    if (is_picture || chunk.type == "ALPH") {
      append_chunk(form, chunk.type, chunk.content.rest());
    }
    if (is_picture) {
      const auto [width, height] = bitstream_size(chunk);
      CodedFrame frame{Format::webp, width, height};
      append_chunk(frame.bytes, "RIFF", form);
      return frame;
    }
  }
  list.fail("it has no picture");
}

Container read(Cursor file) {
  Cursor list = take_chunk(file).content;
  list.take(4);
  Container container;
  Cursor frame_chunks = list;
  // Some writers leave a few bytes after the last chunk.
  for (bool has_frame = false; list.rest().size() >= 8;) {
    auto [type, content] = take_chunk(list);
    if (type == "VP8X") {
      content.take(4);
      const std::uint32_t width = content.little_endian(3) + 1;
      std::tie(container.width, container.height) =
          file.checked_size(width, content.little_endian(3) + 1);
    } else if (type == "EXIF") {
      container.orientation = exif_orientation(content.rest());
    } else if (type == "ANMF" && !std::exchange(has_frame, true)) {
      container.left = 2 * static_cast<int>(content.little_endian(3));
      container.top = 2 * static_cast<int>(content.little_endian(3));
      content.take(10);  // The size, which the bitstream repeats, and how the frame is played.
      frame_chunks = content;
    }
  }
  container.frame = read_frame(frame_chunks);
  if (container.width == 0) {
    container.width = container.frame.width;
    container.height = container.frame.height;
  }
  if (container.left + container.frame.width > container.width ||
      container.top + container.frame.height > container.height) {
    file.fail("its picture is larger than its canvas");
  }
  return container;
}

}  // namespace webp

namespace gif {

void skip_palette(Cursor& file, std::uint32_t flags) {
  file.take((flags & 0x80) == 0 ? 0 : 6U << (flags & 7));
}

void skip_blocks(Cursor& file) {
  while (!file.take(file.byte()).empty()) {
  }
}

Container read(Cursor file) {
  const std::string_view start = file.rest();
  file.take(6);
  const std::uint32_t width = file.little_endian(2);
  const std::pair<int, int> size = file.checked_size(width, file.little_endian(2));
  const std::uint32_t flags = file.byte();
  file.take(2);
  skip_palette(file, flags);
  for (std::string_view kind = file.take(1); kind != ","; kind = file.take(1)) {
    if (kind != "!") {
      file.fail("it has no picture");
    }
    file.take(1);
    skip_blocks(file);
  }
  file.take(8);
  skip_palette(file, file.byte());
  file.take(1);
  skip_blocks(file);
  return whole_canvas(Format::gif, size, std::string(file.since(start)) + ';', 1);
}

}  // namespace gif

/// Files that people take for images.
struct OtherFormat {
  std::size_t offset;
  std::string_view signature;
  std::string_view description;
};

constexpr std::array<OtherFormat, 12> other_formats{{
    {4, "ftypavi", "an AVIF image"},
    {4, "ftyphe", "a HEIC image"},
    {4, "ftypmif1", "a HEIC image"},
    {4, "ftyp", "a video"},
    {4, "JXL ", "a JPEG XL image"},
    {0, "\xFF\x0A", "a JPEG XL image"},
    {0, "%PDF", "a PDF document"},
    {0, "<svg", "an SVG drawing"},
    {0, "<?xml", "an SVG drawing or other XML"},
    {0, "II*\0"sv, "a TIFF image"},
    {0, "MM\0*"sv, "a TIFF image"},
    {0, "BM", "a BMP image"},
}};

bool has_at(std::string_view file, std::size_t offset, std::string_view signature) {
  return file.substr(std::min(offset, file.size())).starts_with(signature);
}

std::string_view describe_other_format(std::string_view file) {
  for (const auto& [offset, signature, description] : other_formats) {
    if (has_at(file, offset, signature)) {
      return description;
    }
  }
  return file.empty() ? "empty" : "in an unknown format";
}

}  // namespace

std::optional<Format> format_of(std::string_view file) {
  if (file.starts_with("\xFF\xD8\xFF")) {
    return Format::jpeg;
  }
  if (file.starts_with(png_signature)) {
    return Format::png;
  }
  if (file.starts_with("RIFF") && has_at(file, 8, "WEBP")) {
    return Format::webp;
  }
  if (file.starts_with("GIF87a") || file.starts_with("GIF89a")) {
    return Format::gif;
  }
  return std::nullopt;
}

Container read_container(std::string_view file, std::string_view name) {
  const std::optional<Format> format = format_of(file);
  if (!format) {
    throw ArgumentError("{} is {}; give a JPEG, PNG, WebP or GIF image", name,
                        describe_other_format(file));
  }
  const Cursor cursor(file, name, *format);
  switch (*format) {
    case Format::jpeg:
      return jpeg::Reader(cursor).read();
    case Format::png:
      return read_png(cursor);
    case Format::webp:
      return webp::read(cursor);
    case Format::gif:
      break;
  }
  return gif::read(cursor);
}

}  // namespace kamerton::image
