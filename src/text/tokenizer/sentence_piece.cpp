#include "text/tokenizer/sentence_piece.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <optional>

#include "base/error.h"
#include "base/utf8.h"
#include "formats/gguf/metadata.h"

namespace kamerton {
namespace {

constexpr std::string_view scheme_key = "tokenizer.metaspace.prepend_scheme";

/// An integer that rises as the score falls.
std::uint32_t rank_of(float score) {
  const auto bits = std::bit_cast<std::uint32_t>(score);
  return score < 0 ? bits : ~bits & 0x7FFFFFFFU;
}

bool has_merges(const Metadata& metadata) {
  return metadata.get<std::string_view>("tokenizer.ggml.model") == "gemma4";
}

SpacePrefix read_space_prefix(const Metadata& metadata) {
  const auto scheme = metadata.get<std::string_view>(scheme_key, "always");
  if (scheme != "always" && scheme != "first") {
    fail_vocabulary(metadata, scheme_key, R"(is neither "always" nor "first")");
  }
  if (!metadata.get<bool>("tokenizer.ggml.add_space_prefix", !has_merges(metadata))) {
    return SpacePrefix::none;
  }
  return scheme == "first" ? SpacePrefix::first : SpacePrefix::each;
}

}  // namespace

void SentencePiece::unescape(std::string_view spelling, std::string& bytes) {
  constexpr std::string_view space = "▁";
  for (auto at = spelling.find(space); at != std::string_view::npos; at = spelling.find(space)) {
    bytes += spelling.substr(0, at);
    bytes += ' ';
    spelling.remove_prefix(at + space.size());
  }
  bytes += spelling;
}

SentencePiece::SentencePiece(const Metadata& metadata, const Vocabulary& vocabulary)
    : vocabulary_(vocabulary),
      space_prefix_(read_space_prefix(metadata)),
      shares_prefix_(metadata.contains(scheme_key)),
      splits_at_spaces_(metadata.get<bool>("tokenizer.metaspace.split", false)),
      unknown_(find_token(metadata, "tokenizer.ggml.unknown_token_id", vocabulary).value_or(0)) {
  if (has_merges(metadata)) {
    merges_.emplace(metadata, vocabulary, unescape);
  } else {
    std::ranges::transform(read_scores(metadata, vocabulary), std::back_inserter(ranks_), rank_of);
  }
  byte_tokens_.fill(-1);
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::string_view piece = vocabulary.piece(token);
    if (vocabulary.kind(token) == TokenKind::byte) {
      byte_tokens_[static_cast<unsigned char>(piece.front())] = token;
    }
    for (std::size_t index = 1; index < piece.size() && !splits_at_spaces_; ++index) {
      if (piece[index] == ' ') {
        precedes_space_.set(static_cast<unsigned char>(piece[index - 1]));
      }
    }
  }
}

void SentencePiece::segment(std::string_view text, std::vector<Token>& tokens) const {
  const bool wants_space =
      space_prefix_ == SpacePrefix::each || (space_prefix_ == SpacePrefix::first && tokens.empty());
  const bool has_space = shares_prefix_ && (text.starts_with(' ') || text.starts_with("▁"));
  std::string spaced = wants_space && !has_space ? " " : "";
  unescape(text, spaced);
  // Merging word by word gives the same tokens as merging all at once, from a heap that stays tiny.
  PairMerger merger;
  for (std::string_view rest = spaced; !rest.empty();) {
    const std::size_t length = word_length(rest);
    merge_word(rest.substr(0, length), merger, tokens);
    rest.remove_prefix(length);
  }
}

std::size_t SentencePiece::word_length(std::string_view text) const {
  for (std::size_t index = 1; index < text.size(); ++index) {
    if (text[index] == ' ' && !precedes_space_[static_cast<unsigned char>(text[index - 1])]) {
      return index;
    }
  }
  return text.size();
}

void SentencePiece::merge_word(std::string_view word, PairMerger& merger,
                               std::vector<Token>& tokens) const {
  // Most code points merge, so a code point's own token is looked up only if it is left over.
  constexpr Token unmerged = -1;
  for (std::string_view rest = word; !rest.empty();) {
    const std::size_t length = std::max<std::size_t>(utf8_code_point_length(rest), 1);
    merger.add(length, unmerged);
    rest.remove_prefix(length);
  }
  const auto find_merge = [this](std::string_view bytes, std::size_t left_length) {
    if (merges_) {
      return merges_->find(bytes, left_length);
    }
    const std::optional<Token> token = vocabulary_.find(bytes);
    return token ? Merge{ranks_[static_cast<std::size_t>(*token)], *token} : Merge{};
  };
  merger.merge(word, find_merge, [&](std::string_view bytes, Token merged) {
    if (const auto token = merged == unmerged ? vocabulary_.find(bytes) : merged) {
      tokens.push_back(*token);
    } else {
      fall_back(bytes, tokens);
    }
  });
}

void SentencePiece::fall_back(std::string_view code_point, std::vector<Token>& tokens) const {
  const auto byte_token = [this](char byte) {
    return byte_tokens_[static_cast<unsigned char>(byte)];
  };
  if (std::ranges::all_of(code_point, [&](char byte) { return byte_token(byte) >= 0; })) {
    for (const char byte : code_point) {
      tokens.push_back(byte_token(byte));
    }
  } else if (tokens.empty() || tokens.back() != unknown_) {
    tokens.push_back(unknown_);
  }
}

}  // namespace kamerton
