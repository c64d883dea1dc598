#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <span>

#include "text/tokenizer/vocabulary.h"

namespace kamerton {

AddedTokens::AddedTokens(const Vocabulary& vocabulary) {
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::string_view spelling = vocabulary.piece(token);
    if (vocabulary.is_added(token) && !spelling.empty()) {
      entries_.push_back({spelling, token, vocabulary.is_markup(token)});
      first_bytes_.set(static_cast<unsigned char>(spelling.front()));
    }
  }
  std::ranges::stable_sort(entries_, {}, &Entry::spelling);
  const auto repeated = std::ranges::unique(entries_, {}, &Entry::spelling);
  entries_.erase(repeated.begin(), repeated.end());
}

std::optional<AddedTokens::Entry> AddedTokens::match(std::string_view text,
                                                     std::size_t markup_length) const {
  std::optional<Entry> longest;
  // The entries that start with the first `depth` bytes of the text and go on.
  std::span<const Entry> candidates = entries_;
  for (std::size_t depth = 0; depth < text.size() && !candidates.empty(); ++depth) {
    const auto next_byte = [depth](const Entry& entry) {
      return static_cast<unsigned char>(entry.spelling[depth]);
    };
    const auto found = std::ranges::equal_range(candidates, static_cast<unsigned char>(text[depth]),
                                                {}, next_byte);
    candidates = {found.begin(), found.end()};
    if (!candidates.empty() && candidates.front().spelling.size() == depth + 1) {
      if (!candidates.front().markup || depth < markup_length) {
        longest = candidates.front();
      }
      candidates = candidates.subspan(1);
    }
  }
  return longest;
}

std::optional<Token> AddedTokens::find(std::string_view spelling) const {
  const std::optional<Entry> entry = match(spelling, spelling.size());
  if (entry && entry->spelling == spelling) {
    return entry->token;
  }
  return std::nullopt;
}

}  // namespace kamerton
