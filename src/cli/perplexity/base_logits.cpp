#include "cli/perplexity/base_logits.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/arithmetic.h"
#include "formats/diagnosis.h"

namespace kamerton::cli {
namespace {

constexpr std::array<char, 8> magic{'_', 'l', 'o', 'g', 'i', 't', 's', '_'};
/// Log-probabilities further than this below the best are stored as the floor.
constexpr float stored_range = 16;

struct Header {
  std::array<char, 8> magic;
  std::int32_t context;
  std::int32_t vocabulary;
  std::int32_t chunks;
};

struct RowScale {
  float step;
  float floor;
};

constexpr std::size_t scale_words = sizeof(RowScale) / sizeof(std::uint16_t);

std::size_t row_words(int vocabulary) {
  return scale_words + round_up(vocabulary, 2);
}

std::uint64_t file_bytes(const ChunkedText& text, int vocabulary) {
  const auto rows = static_cast<std::uint64_t>(text.chunks()) * text.scored_per_chunk();
  return sizeof(Header) + text.tokens.size() * sizeof(Token) +
         rows * row_words(vocabulary) * sizeof(std::uint16_t);
}

}  // namespace

BaseLogitsWriter::BaseLogitsWriter(const std::filesystem::path& path, const ChunkedText& text,
                                   int vocabulary)
    : file_(path, file_bytes(text, vocabulary)), row_(row_words(vocabulary)) {
  const Header header{magic, text.context, vocabulary, text.chunks()};
  file_.write(std::as_bytes(std::span(&header, 1)));
  file_.write(std::as_bytes(std::span(text.tokens)));
}

void BaseLogitsWriter::write_row(std::span<const float> log_probabilities) {
  constexpr float max_steps = std::numeric_limits<std::uint16_t>::max();
  const auto [lowest, highest] = std::ranges::minmax(log_probabilities);
  const float floor = std::max(lowest, highest - stored_range);
  const RowScale scale{.step = (highest - floor) / max_steps, .floor = floor};
  std::memcpy(row_.data(), &scale, sizeof(scale));
  std::ranges::transform(log_probabilities, row_.begin() + scale_words, [&](float value) {
    const float steps = value > floor ? std::min((value - floor) / scale.step, max_steps) : 0;
    return static_cast<std::uint16_t>(std::lrint(steps));
  });
  file_.write(std::as_bytes(std::span(row_)));
}

BaseLogitsReader::BaseLogitsReader(const std::filesystem::path& path, int vocabulary)
    : storage_(Storage::map(path)),
      unread_(storage_->bytes()),
      row_(row_words(vocabulary)),
      log_probabilities_(vocabulary) {
  const auto require = [&](bool condition, std::string_view problem) {
    if (!condition) {
      throw FileError("{} {}; write it with --kl-divergence-base and no --kl-divergence",
                      path.string(), problem);
    }
  };
  Header header{};
  require(unread_.size() >= sizeof(header), "is too short to hold base logits");
  read(std::as_writable_bytes(std::span(&header, 1)));
  require(header.magic == magic && header.context >= 3 && header.chunks >= 1,
          "does not hold base logits");
  require(header.vocabulary == vocabulary,
          fmt::format("is for a vocabulary of {} tokens, and the model has {}", header.vocabulary,
                      vocabulary));
  const std::int64_t tokens = std::int64_t{header.context} * header.chunks;
  require(tokens <= std::numeric_limits<int>::max() && tokens * sizeof(Token) <= unread_.size(),
          "is truncated");
  text_ = {.context = header.context, .tokens = std::vector<Token>(tokens)};
  require(file_bytes(text_, vocabulary) <= storage_->bytes().size(), "is truncated");
  read(std::as_writable_bytes(std::span(text_.tokens)));
  require(std::ranges::all_of(text_.tokens, [&](Token id) { return id >= 0 && id < vocabulary; }),
          "holds a token outside the vocabulary");
}

std::span<const float> BaseLogitsReader::read_row() {
  read(std::as_writable_bytes(std::span(row_)));
  RowScale scale{};
  std::memcpy(&scale, row_.data(), sizeof(scale));
  for (std::size_t token = 0; token < log_probabilities_.size(); ++token) {
    log_probabilities_[token] =
        scale.floor + scale.step * static_cast<float>(row_[scale_words + token]);
  }
  return log_probabilities_;
}

void BaseLogitsReader::read(std::span<std::byte> into) {
  KAMERTON_ASSERT(into.size() <= unread_.size());
  std::ranges::copy(unread_.first(into.size()), into.begin());
  storage_->release(unread_.first(into.size()));
  unread_ = unread_.subspan(into.size());
}

}  // namespace kamerton::cli
