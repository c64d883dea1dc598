#include "text/tokenizer/space_stripper.h"

#include <algorithm>
#include <array>

#include "formats/gguf/metadata.h"

namespace kamerton {
namespace {

/// Unicode's White_Space.
constexpr auto space_spellings = std::to_array<std::string_view>(
    {" ",      "\t",     "\n",     "\v",     "\f",     "\r",     "\u0085", "\u00A0", "\u1680",
     "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006", "\u2007", "\u2008",
     "\u2009", "\u200A", "\u2028", "\u2029", "\u202F", "\u205F", "\u3000"});

/// The length of a space that `is_there`, or 0.
std::size_t space_length(const auto& is_there) {
  const auto* found = std::ranges::find_if(space_spellings, is_there);
  return found != space_spellings.end() ? found->size() : 0;
}

/// Other converters do not record that nearly all of Phi-3's markers take the space after them.
std::vector<Token> usual_right_strippers(const Metadata& metadata, const Vocabulary& vocabulary) {
  std::vector<Token> tokens;
  if (metadata.get<std::string_view>("general.architecture", "") != "phi3" ||
      metadata.get<std::string_view>("tokenizer.ggml.model") != "llama" ||
      metadata.contains("kamerton.converter_version")) {
    return tokens;
  }
  for (Token token = 0; token < vocabulary.size(); ++token) {
    if (const std::string_view piece = vocabulary.piece(token);
        vocabulary.is_added(token) && piece != "<unk>" && piece != "<s>" &&
        piece != "<|endoftext|>") {
      tokens.push_back(token);
    }
  }
  return tokens;
}

}  // namespace

SpaceStripper::SpaceStripper(const Metadata& metadata, const Vocabulary& vocabulary)
    : strip_left_(read_tokens(metadata, left_key, vocabulary)),
      strip_right_(metadata.contains(right_key) ? read_tokens(metadata, right_key, vocabulary)
                                                : usual_right_strippers(metadata, vocabulary)) {}

std::string_view SpaceStripper::between(std::optional<Token> before, std::string_view text,
                                        std::optional<Token> after) const {
  if (before && std::ranges::binary_search(strip_right_, *before)) {
    while (const std::size_t length =
               space_length([&](std::string_view space) { return text.starts_with(space); })) {
      text.remove_prefix(length);
    }
  }
  if (after && std::ranges::binary_search(strip_left_, *after)) {
    while (const std::size_t length =
               space_length([&](std::string_view space) { return text.ends_with(space); })) {
      text.remove_suffix(length);
    }
  }
  return text;
}

}  // namespace kamerton
