#pragma once

#include <bitset>
#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace kamerton {

class Vocabulary;

/// The control and user-defined tokens: those that are found by their spelling, before the text
/// around them is segmented.
class AddedTokens {
 public:
  struct Entry {
    std::string_view spelling;
    Token token;
    bool markup;
  };

  /// Keeps views into `vocabulary`.
  explicit AddedTokens(const Vocabulary& vocabulary);

  [[nodiscard]] bool may_start_with(char byte) const {
    return first_bytes_[static_cast<unsigned char>(byte)];
  }

  /// The longest token that `text` starts with. One that is markup counts only if it fits in the
  /// first `markup_length` bytes.
  [[nodiscard]] std::optional<Entry> match(std::string_view text, std::size_t markup_length) const;

  [[nodiscard]] std::optional<Token> find(std::string_view spelling) const;

 private:
  std::vector<Entry> entries_;  ///< Sorted by spelling, so a common prefix is a range.
  std::bitset<256> first_bytes_;
};

}  // namespace kamerton
