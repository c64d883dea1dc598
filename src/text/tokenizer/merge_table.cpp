#include "text/tokenizer/merge_table.h"

#include "formats/diagnosis.h"
#include "formats/gguf/metadata.h"
#include "text/tokenizer/added_tokens.h"

namespace kamerton {

MergeTable::MergeTable(const Metadata& metadata, const Vocabulary& vocabulary,
                       Vocabulary::Unescape unescape)
    : vocabulary_(vocabulary) {
  constexpr std::string_view merges_key = "tokenizer.ggml.merges";
  const auto merges = metadata.get_array<std::string_view>(merges_key);
  splits_.resize(merges.size());
  first_ranks_.assign(static_cast<std::size_t>(vocabulary_.size()), Merge::never);
  std::optional<AddedTokens> added_tokens;
  std::string bytes;
  for (std::uint32_t rank = 0; rank < merges.size(); ++rank) {
    const std::string_view merge = merges[rank];
    const auto fail = [&](std::string_view fault) {
      fail_vocabulary(metadata, merges_key,
                      fmt::format("has {} at {}, which {}", quote(merge), rank, fault));
    };
    const std::size_t space = merge.find(' ', 1);
    if (space == std::string_view::npos || space + 1 == merge.size()) {
      fail("is not two tokens with a space between");
    }
    bytes.clear();
    unescape(merge.substr(0, space), bytes);
    const auto left_length = static_cast<std::uint32_t>(bytes.size());
    unescape(merge.substr(space + 1), bytes);
    if (const std::optional<Token> token = vocabulary_.find(bytes)) {
      if (rank_of(*token, left_length) == Merge::never) {
        std::uint32_t& first = first_ranks_[static_cast<std::size_t>(*token)];
        splits_[rank] = {left_length, first};
        first = rank;
      }
      continue;
    }
    // A merge that makes a control token is legal, but must never apply.
    if (!added_tokens) {
      added_tokens.emplace(vocabulary_);
    }
    if (!added_tokens->find(bytes)) {
      fail("does not make a token");
    }
  }
}

std::uint32_t MergeTable::rank_of(Token token, std::size_t left_length) const {
  std::uint32_t rank = first_ranks_[static_cast<std::size_t>(token)];
  while (rank != Merge::never && splits_[rank].left_length != left_length) {
    rank = splits_[rank].next;
  }
  return rank;
}

}  // namespace kamerton
