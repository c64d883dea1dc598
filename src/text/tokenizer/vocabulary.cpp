#include "text/tokenizer/vocabulary.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "formats/diagnosis.h"
#include "formats/gguf/metadata.h"
#include "text/tokenizer/end_markers.h"

namespace kamerton {
namespace {

constexpr std::string_view tokens_key = "tokenizer.ggml.tokens";
constexpr std::string_view kinds_key = "tokenizer.ggml.token_type";
constexpr std::size_t most_tokens = std::size_t{1} << 24U;

/// Reads "<0x0A>".
std::optional<char> parse_byte(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) {
    return std::nullopt;
  }
  unsigned value = 0;
  if (std::from_chars(&spelling[3], &spelling[5], value, 16).ptr != &spelling[5]) {
    return std::nullopt;
  }
  return static_cast<char>(value);
}

std::uint32_t hash_of(std::string_view bytes) {
  return static_cast<std::uint32_t>(XXH3_64bits(bytes.data(), bytes.size()));
}

void check_one_per_token(const Metadata& metadata, std::string_view key, std::size_t count,
                         std::size_t tokens) {
  if (count != tokens) {
    fail_vocabulary(metadata, key, fmt::format("has {} values for {} tokens", count, tokens));
  }
}

}  // namespace

Vocabulary::Vocabulary(const Metadata& metadata, Unescape unescape) {
  const auto spellings = metadata.get_array<std::string_view>(tokens_key);
  const std::size_t most_bytes = metadata.entry(tokens_key)->bytes.size();
  if (spellings.empty() || spellings.size() > most_tokens ||
      most_bytes > std::numeric_limits<std::uint32_t>::max()) {
    fail_vocabulary(metadata, tokens_key,
                    fmt::format("has {} tokens in {} bytes", spellings.size(), most_bytes));
  }
  const auto kinds = metadata.contains(kinds_key)
                         ? metadata.get_array<std::int32_t>(kinds_key)
                         : std::vector(spellings.size(), static_cast<int>(TokenKind::normal));
  check_one_per_token(metadata, kinds_key, kinds.size(), spellings.size());

  bytes_.reserve(most_bytes);
  kinds_.reserve(spellings.size());
  offsets_.reserve(spellings.size() + 1);
  offsets_.push_back(0);
  const EndMarkers end_markers(metadata);
  for (std::size_t index = 0; index < spellings.size(); ++index) {
    if (kinds[index] < static_cast<int>(TokenKind::normal) ||
        kinds[index] > static_cast<int>(TokenKind::byte)) {
      fail_vocabulary(metadata, kinds_key,
                      fmt::format("gives token {} the unknown type {}", index, kinds[index]));
    }
    auto kind = static_cast<TokenKind>(kinds[index]);
    if (end_markers.includes(size(), spellings[index], kind)) {
      end_markers_.push_back(size());
      kind = TokenKind::control;
    }
    append(spellings[index], kind, unescape, metadata);
  }
  build_index(spellings);
}

void Vocabulary::append(std::string_view spelling, TokenKind kind, Unescape unescape,
                        const Metadata& metadata) {
  if (kind == TokenKind::unknown) {
    kind = TokenKind::control;
  }
  if (kind == TokenKind::normal) {
    unescape(spelling, bytes_);
  } else if (kind == TokenKind::byte) {
    const std::optional<char> byte = parse_byte(spelling);
    if (!byte) {
      fail_vocabulary(
          metadata, tokens_key,
          fmt::format("spells byte token {} as {}, not like <0x0A>", size(), quote(spelling)));
    }
    bytes_ += *byte;
  } else if (kind != TokenKind::unused) {
    bytes_ += spelling;
  }
  kinds_.push_back(kind);
  offsets_.push_back(static_cast<std::uint32_t>(bytes_.size()));
}

bool Vocabulary::is_markup(Token token) const {
  if (kind(token) != TokenKind::user_defined) {
    return kind(token) == TokenKind::control;
  }
  const std::string_view text = piece(token);
  const bool has_bar = text.starts_with("<|") || text.starts_with("<｜") || text.ends_with("|>");
  return has_bar && text.starts_with('<') && text.ends_with('>') && text != "<|>";
}

void Vocabulary::build_index(std::span<const std::string_view> spellings) {
  const auto supersedes = [&](Token later, Token earlier) {
    const auto is_plain = [&](Token token) {
      return piece(token) == spellings[static_cast<std::size_t>(token)];
    };
    return kind(earlier) == TokenKind::normal && is_plain(earlier) && !is_plain(later);
  };
  slots_.resize(std::bit_ceil(2 * kinds_.size()));
  for (Token token = 0; token < size(); ++token) {
    if (kind(token) == TokenKind::normal || (is_added(token) && !is_markup(token))) {
      const std::uint32_t hash = hash_of(piece(token));
      Slot& slot = slots_[locate(piece(token), hash)];
      if (slot.token < 0 || supersedes(token, slot.token)) {
        slot = {hash, token};
      }
    }
  }
}

std::size_t Vocabulary::locate(std::string_view bytes, std::uint32_t hash) const {
  const std::size_t mask = slots_.size() - 1;
  for (std::size_t index = hash & mask;; index = (index + 1) & mask) {
    const Slot& slot = slots_[index];
    if (slot.token < 0 || (slot.hash == hash && piece(slot.token) == bytes)) {
      return index;
    }
  }
}

std::optional<Token> Vocabulary::find(std::string_view bytes) const {
  const Token token = slots_[locate(bytes, hash_of(bytes))].token;
  return token < 0 ? std::nullopt : std::optional(token);
}

void fail_vocabulary(const Metadata& metadata, std::string_view key, std::string_view fault) {
  throw_inconsistent(metadata.source(), "{} {}", key, fault);
}

std::vector<float> read_scores(const Metadata& metadata, const Vocabulary& vocabulary) {
  constexpr std::string_view key = "tokenizer.ggml.scores";
  std::vector<float> scores = metadata.get_array<float>(key);
  check_one_per_token(metadata, key, scores.size(), static_cast<std::size_t>(vocabulary.size()));
  if (const auto bad = std::ranges::find_if(scores, [](float score) { return std::isnan(score); });
      bad != scores.end()) {
    fail_vocabulary(metadata, key, fmt::format("is NaN for token {}", bad - scores.begin()));
  }
  return scores;
}

Token checked_token(const Metadata& metadata, std::string_view key, std::int64_t id,
                    const Vocabulary& vocabulary) {
  if (id < 0 || id >= vocabulary.size()) {
    fail_vocabulary(metadata, key,
                    fmt::format("is {}, but there are {} tokens", id, vocabulary.size()));
  }
  return static_cast<Token>(id);
}

std::vector<Token> read_tokens(const Metadata& metadata, std::string_view key,
                               const Vocabulary& vocabulary) {
  std::vector<Token> tokens;
  if (metadata.contains(key)) {
    for (const std::int64_t id : metadata.get_array<std::int64_t>(key)) {
      tokens.push_back(checked_token(metadata, key, id, vocabulary));
    }
  }
  std::ranges::sort(tokens);
  return tokens;
}

std::optional<Token> find_token(const Metadata& metadata, std::string_view key,
                                const Vocabulary& vocabulary) {
  const auto id = metadata.find<std::int64_t>(key);
  // Converters have written "none" as -1, signed or not.
  if (!id || *id == -1 || *id == std::int64_t{UINT32_MAX}) {
    return std::nullopt;
  }
  return checked_token(metadata, key, *id, vocabulary);
}

}  // namespace kamerton
