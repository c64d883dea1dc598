#include "speech/audio/ffmpeg/length_check.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace kamerton::speech::ffmpeg {
namespace {

/// How a container that is a list of chunks writes their headers.
struct ChunkLayout {
  std::string_view signature;
  std::size_t id_bytes;
  std::size_t size_bytes;
  bool big_endian;
  bool size_counts_header;
  std::size_t alignment;
};

constexpr std::array<ChunkLayout, 7> chunk_layouts{{
    {"RIFF", 4, 4, false, false, 2},
    {"RIFX", 4, 4, true, false, 2},
    {"RF64", 4, 4, false, false, 2},
    {"BW64", 4, 4, false, false, 2},
    {"riff", 16, 8, false, true, 8},
    {"FORM", 4, 4, true, false, 2},
    {"caff", 4, 8, true, false, 1},
}};

const ChunkLayout* find_layout(std::string_view signature) {
  const auto* found = std::ranges::find(chunk_layouts, signature, &ChunkLayout::signature);
  return found != chunk_layouts.end() ? found : nullptr;
}

std::uint64_t to_number(std::string bytes, bool big_endian = false) {
  if (!big_endian) {
    std::ranges::reverse(bytes);
  }
  std::uint64_t number = 0;
  for (const unsigned char byte : bytes) {
    number = number << 8U | byte;
  }
  return number;
}

/// A program that writes to a pipe cannot go back for a size, and leaves one near 2 or 4 GiB.
bool is_placeholder(double bytes) {
  const auto near = [&](double limit) { return bytes > limit - 0x1p25 && bytes < limit + 0x1p16; };
  return near(0x1p31) || near(0x1p32);
}

bool ends_inside_ogg_page(AudioInput& input) {
  // The last byte of the header counts the bytes after it that give the sizes of the segments.
  constexpr std::size_t header_bytes = 27;
  constexpr std::uint64_t max_page_bytes = header_bytes + 255 + 255 * 255;
  const std::uint64_t size = *input.size();
  const std::string tail = input.peek(size - std::min(size, max_page_bytes), max_page_bytes);
  const std::size_t start = tail.rfind(std::string_view("OggS\0", 5));
  if (start == std::string::npos) {
    return false;
  }
  const std::string page = tail.substr(start);
  if (page.size() < header_bytes) {
    return true;
  }
  const std::size_t segments = static_cast<unsigned char>(page[header_bytes - 1]);
  std::size_t page_bytes = header_bytes + segments;
  for (const unsigned char segment_bytes : page.substr(header_bytes, segments)) {
    page_bytes += segment_bytes;
  }
  return page_bytes > page.size();
}

}  // namespace

LengthCheck::LengthCheck(AudioInput& input, AVFormatContext& format, std::string signature)
    : input_(input), format_(format), signature_(std::move(signature)) {
  if (is("wav") && (signature_ == "RIFF" || signature_ == "RIFX")) {
    // A recorder that is stopped abruptly leaves too small a size. So the demuxer reads on past
    // it, and `admit` decides. It stands at the first sample, which follows that size.
    const std::uint64_t begin = avio_tell(format.pb);
    const std::uint64_t bytes = to_number(input.peek(begin - 4, 4), signature_ == "RIFX");
    stated_end_ = begin + bytes;
    end_is_placeholder_ = is_placeholder(static_cast<double>(bytes));
    av_opt_set_int(&format, "ignore_length", 1, AV_OPT_SEARCH_CHILDREN);
    return;
  }
  stated_bytes_ = read_stated_bytes();
  if (is("mov") || is("avi")) {
    return;  // The index of the one and the size of the other tell more than their durations.
  }
  stated_seconds_ = to_seconds(format.duration);
  for (const AVStream* stream : std::span(format.streams, format.nb_streams)) {
    const std::optional<double> seconds = to_seconds(stream->duration, stream->time_base);
    const auto byte_rate = static_cast<double>(stream->codecpar->bit_rate) / 8;
    if (stream->codecpar->codec_type == AVMEDIA_TYPE_AUDIO && seconds &&
        !is_placeholder(*seconds * byte_rate)) {
      stated_seconds_ = std::max(stated_seconds_, seconds);
    }
  }
}

bool LengthCheck::admit(AVPacket& packet) {
  const AVRational unit = format_.streams[packet.stream_index]->time_base;
  reached_seconds_ = std::max(reached_seconds_, to_seconds(packet.pts, unit).value_or(0) +
                                                    to_seconds(packet.duration, unit).value_or(0));
  if (packet.pos < 0) {
    return true;
  }
  const std::uint64_t begin = packet.pos;
  reached_offset_ = begin + packet.size;
  if (!stated_end_ || sequel_ || reached_offset_ <= stated_end_) {
    return true;
  }
  sequel_ = find_sequel(*stated_end_);
  if (sequel_ == Sequel::sound) {
    return true;
  }
  av_shrink_packet(&packet, static_cast<int>(*stated_end_ - std::min(begin, *stated_end_)));
  return false;
}

void LengthCheck::finish(AVStream& track, double seconds) {
  // Containers round their lengths, and need not say how long a video's last picture stays.
  const double slack_seconds = format_.nb_streams > 1 ? 1 : 0.25;
  if (is_cut_off(track)) {
    throw FileError("{} is cut off after {:.1f} s; copy or download it again", input_.name(),
                    seconds);
  }
  if (is("flv") && format_.duration_estimation_method == AVFMT_DURATION_FROM_STREAM) {
    stated_seconds_ = to_seconds(format_.duration);  // It comes with the first packet.
  }
  if (std::max(reached_seconds_, seconds) + slack_seconds < stated_seconds_) {
    throw FileError(
        "{} is cut off or damaged: it holds {:.1f} s of the {:.1f} s in its header; copy or "
        "download it again",
        input_.name(), seconds, *stated_seconds_);
  }
  const bool has_plain_samples = av_get_bits_per_sample(track.codecpar->codec_id) > 0;
  const bool is_one_chunk = !is("avi") && find_layout(signature_) != nullptr;
  if (!stated_end_ && reached_offset_ && has_plain_samples && is_one_chunk) {
    const std::uint64_t end = *reached_offset_;
    const auto slack_bytes = static_cast<std::uint64_t>(
        slack_seconds * static_cast<double>(track.codecpar->bit_rate) / 8);
    const bool has_more = end + slack_bytes < input_.size();
    sequel_ = has_more ? find_sequel(end) : sequel_;
    if (has_more && sequel_ == Sequel::sound) {
      throw FileError(
          "{} is damaged: its header counts {:.1f} s, but {} more bytes follow; import it into an "
          "audio editor as raw data, and save that",
          input_.name(), seconds, *input_.size() - end);
    }
  }
  if (sequel_ == Sequel::recording) {
    throw FileError(
        "{} has the header of another recording after {:.1f} s; give each in a file of its own",
        input_.name(), seconds);
  }
}

bool LengthCheck::is(std::string_view demuxer) const {
  return std::string_view(format_.iformat->name).starts_with(demuxer);
}

std::optional<std::uint64_t> LengthCheck::read_stated_bytes() {
  const auto number_at = [this](std::uint64_t offset, std::size_t count, bool big_endian = false) {
    return to_number(input_.peek(offset, count), big_endian);
  };
  // A size that is not known may be all ones.
  constexpr std::uint64_t most_bytes = std::uint64_t{1} << 60;
  std::uint64_t start = 0;
  std::uint64_t bytes = most_bytes;
  if (is("avi")) {
    bytes = number_at(4, 4);
  } else if (is("w64")) {
    bytes = number_at(16, 8);
  } else if (is("asf")) {
    // The object of the data follows that of the header. Each has its size after a GUID.
    start = number_at(16, 8);
    bytes = number_at(start + 16, 8);
  } else if (is("caf")) {
    // The demuxer stands at the first sample, which follows the chunk's size and an edit count.
    start = avio_tell(format_.pb) - 4;
    bytes = number_at(start - 8, 8, /*big_endian=*/true);
  }
  const bool known = bytes < most_bytes && !is_placeholder(static_cast<double>(bytes));
  return known ? std::optional(start + bytes) : std::nullopt;
}

LengthCheck::Sequel LengthCheck::find_sequel(std::uint64_t offset) {
  // Samples can look like one chunk's header, but not like a list of them that ends with the file.
  constexpr std::uint64_t max_chunk_bytes = std::uint64_t{64} << 20;
  const ChunkLayout& layout = *find_layout(signature_);
  const std::size_t header_bytes = layout.id_bytes + layout.size_bytes;
  while (true) {
    // Not every program pads its chunks.
    while (offset % layout.alignment != 0 && input_.peek(offset, 1) == std::string(1, '\0')) {
      ++offset;
    }
    const std::string header = input_.peek(offset, header_bytes);
    if (header.size() < header_bytes || header.starts_with("ID3") || header.starts_with("TAG") ||
        header.starts_with("APETAGEX")) {
      return Sequel::tags;
    }
    if (header.starts_with(signature_)) {
      return Sequel::recording;
    }
    const std::uint64_t size = to_number(header.substr(layout.id_bytes), layout.big_endian);
    const std::uint64_t end = offset + size + (layout.size_counts_header ? 0 : header_bytes);
    const bool is_named = std::ranges::all_of(
        header.substr(0, 4), [](char letter) { return letter >= ' ' && letter <= '~'; });
    if (!is_named || size > max_chunk_bytes || end < offset + header_bytes ||
        input_.peek(end - 1, 1).empty()) {
      return Sequel::sound;
    }
    offset = end;
  }
}

bool LengthCheck::is_cut_off(AVStream& track) {
  if (stated_end_) {
    return !end_is_placeholder_ && std::cmp_less(avio_tell(format_.pb), *stated_end_);
  }
  if (is("mov")) {
    const AVIndexEntry* last =
        avformat_index_get_entry(&track, avformat_index_get_entries_count(&track) - 1);
    return last != nullptr && last->pos > avio_size(format_.pb) - last->size;
  }
  if (stated_bytes_ > input_.size()) {
    return true;
  }
  return is("ogg") && ends_inside_ogg_page(input_);
}

}  // namespace kamerton::speech::ffmpeg
