#include "speech/audio/container.h"

#include <algorithm>
#include <array>
#include <utility>

namespace kamerton::speech {
namespace {

using namespace std::string_view_literals;

unsigned byte_at(std::string_view bytes, std::size_t index) {
  return static_cast<unsigned char>(bytes[index]);
}

std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  for (std::size_t index = bytes.size(); index-- > 0;) {
    value = value << 8U | byte_at(bytes, index);
  }
  return value;
}

/// Steps over ID3 tags, of version 1 and 2.
std::uint64_t skip_tags(AudioInput& input, std::uint64_t offset) {
  constexpr std::size_t header_bytes = 10;
  constexpr std::size_t version_1_bytes = 128;
  while (true) {
    const std::string header = input.peek(offset, header_bytes);
    if (offset > 0 && header.starts_with("TAG")) {
      offset += version_1_bytes;
    } else if (header.size() == header_bytes && header.starts_with("ID3")) {
      std::uint64_t size = 0;
      for (std::size_t index = 6; index < header_bytes; ++index) {
        size = size << 7U | (byte_at(header, index) & 0x7FU);
      }
      const bool has_footer = (byte_at(header, 5) & 0x10U) != 0;
      offset += size + (has_footer ? 2 : 1) * header_bytes;
    } else {
      return offset;
    }
  }
}

struct WavLayout {
  std::uint64_t riff_bytes = 0;  ///< As the header says, like `data_bytes`.
  std::uint64_t data_offset = 0;
  std::uint64_t data_bytes = 0;
  bool plain = false;  ///< Every sample stands alone: integers, floats, A-law or mu-law.

  /// A program that cannot go back to write the length leaves 0, or a number near 2 or 4 GiB.
  [[nodiscard]] bool lacks_length(std::optional<std::uint64_t> file_size) const {
    const auto is_huge = [](std::uint64_t bytes) {
      constexpr std::uint64_t two_gibibytes = std::uint64_t{1} << 31;
      return (bytes + 0x10000) % two_gibibytes < 0x20000 && bytes > two_gibibytes / 2;
    };
    const bool chunks_follow = riff_bytes + 8 > data_offset && file_size == riff_bytes + 8;
    return (data_bytes == 0 || is_huge(data_bytes)) && !chunks_follow;
  }
};

std::optional<WavLayout> read_wav_layout(AudioInput& input) {
  constexpr std::uint64_t max_header_bytes = std::uint64_t{16} << 20;
  constexpr std::array plain_encodings{1U, 3U, 6U, 7U};
  constexpr std::uint64_t extensible = 0xFFFE;
  const std::string riff = input.peek(0, 12);
  if (!riff.starts_with("RIFF") || !riff.ends_with("WAVE")) {
    return std::nullopt;
  }
  WavLayout layout{.riff_bytes = little_endian(riff.substr(4, 4))};
  for (std::uint64_t offset = riff.size(); offset < max_header_bytes;) {
    const std::string chunk = input.peek(offset, 8);
    if (chunk.size() < 8) {
      break;
    }
    offset += chunk.size();
    const std::uint64_t size = little_endian(chunk.substr(4));
    if (chunk.starts_with("data")) {
      layout.data_offset = offset;
      layout.data_bytes = size;
      return layout;
    }
    if (chunk.starts_with("fmt ")) {
      const std::uint64_t tag = little_endian(input.peek(offset, 2));
      const auto encoding = tag == extensible ? little_endian(input.peek(offset + 24, 2)) : tag;
      layout.plain = std::ranges::count(plain_encodings, encoding) > 0;
    }
    offset += size + size % 2;
  }
  return std::nullopt;
}

Stream wav_stream(AudioInput& input, const WavLayout& layout) {
  Stream stream{.format = "WAV", .end = input.size().value_or(Stream::endless)};
  if (layout.lacks_length(input.size())) {
    // These two sizes are how libsndfile marks a file that is still being written.
    stream.header = input.peek(0, layout.data_offset);
    stream.header.replace(4, 4, "\x08\0\0\0"sv);
    stream.header.replace(layout.data_offset - 4, 4, 4, '\0');
    stream.exact_length = input.size().has_value();
  } else {
    const std::uint64_t data_end = layout.data_offset + layout.data_bytes;
    stream.cut_off = data_end > stream.end;
    stream.end = std::min(stream.end, data_end);
  }
  return stream;
}

/// Walks the pages up to one that begins a new link of the chain.
Stream ogg_stream(AudioInput& input, std::uint64_t begin) {
  constexpr std::size_t fixed_bytes = 27;
  constexpr std::size_t max_segments = 255;
  const std::uint64_t size = *input.size();
  Stream stream{.format = "Ogg", .begin = begin, .end = size};
  bool past_first_pages = false;
  for (std::uint64_t offset = begin; offset < size;) {
    const std::string page = input.peek(offset, fixed_bytes + max_segments);
    if (!page.starts_with("OggS")) {
      break;
    }
    if (page.size() < fixed_bytes || page.size() < fixed_bytes + byte_at(page, fixed_bytes - 1)) {
      stream.cut_off = true;
      break;
    }
    const bool is_first_page = (byte_at(page, 5) & 2U) != 0;
    if (is_first_page && past_first_pages) {
      stream.end = offset;
      break;
    }
    past_first_pages = !is_first_page;
    const std::size_t segments = byte_at(page, fixed_bytes - 1);
    offset += fixed_bytes + segments;
    for (std::size_t segment = 0; segment < segments; ++segment) {
      offset += byte_at(page, fixed_bytes + segment);
    }
    stream.cut_off = offset > size;
  }
  return stream;
}

/// Eleven set bits and a layer. AAC has the same bits and no layer.
bool starts_mpeg_frame(std::string_view bytes) {
  return bytes.size() > 1 && byte_at(bytes, 0) == 0xFF && byte_at(bytes, 1) >= 0xE0 &&
         (byte_at(bytes, 1) & 6U) != 0;
}

/// The formats that need no help, by their first bytes.
constexpr std::array<std::pair<std::string_view, std::string_view>, 7> signatures{{
    {"fLaC", "FLAC"},
    {"RIFX", "WAV"},
    {"RF64", "WAV"},
    {"riff", "Wave64"},
    {"FORM", "AIFF"},
    {"caff", "CAF"},
    {".snd", "AU"},
}};

}  // namespace

std::optional<Stream> find_stream(AudioInput& input, std::uint64_t offset) {
  if (const auto layout = offset == 0 ? read_wav_layout(input) : std::nullopt) {
    if (!layout->plain) {
      input.spool();
    }
    return wav_stream(input, *layout);
  }
  input.spool();
  const std::uint64_t begin = skip_tags(input, offset);
  const std::string start = input.peek(begin, 48);
  Stream stream{.begin = begin, .end = *input.size()};
  if (start.starts_with("OggS")) {
    return ogg_stream(input, begin);
  }
  if (starts_mpeg_frame(start)) {
    stream.format = "MP3";
    stream.exact_length =
        start.find("Xing") != std::string::npos || start.find("Info") != std::string::npos;
  } else if (start.starts_with("RIFF") && start.find("WAVE") == 8) {
    stream.format = "WAV";
  }
  for (const auto& [signature, format] : signatures) {
    if (start.starts_with(signature)) {
      stream.format = format;
    }
  }
  return stream.format.empty() ? std::nullopt : std::optional(stream);
}

std::optional<Stream> find_next_stream(AudioInput& input, const Stream& last,
                                       std::uint64_t position) {
  // An MP3 decoder leaves the encoder's padding unread.
  constexpr std::uint64_t max_padding_bytes = 3000;
  if (last.format == "MP3" && position + max_padding_bytes < last.end) {
    return find_stream(input, position);
  }
  if (last.format == "Ogg" && last.end < *input.size()) {
    return find_stream(input, last.end);
  }
  return std::nullopt;
}

}  // namespace kamerton::speech
