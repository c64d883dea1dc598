#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace kamerton {

/// Some added tokens swallow the white space beside them, as `lstrip` and `rstrip` say in
/// `tokenizers`.
class SpaceStripper {
 public:
  /// The keys that list those tokens.
  static constexpr std::string_view left_key = "tokenizer.added.lstrip_token_ids";
  static constexpr std::string_view right_key = "tokenizer.added.rstrip_token_ids";

  /// Throws FileError.
  SpaceStripper(const Metadata& metadata, const Vocabulary& vocabulary);

  /// What the added tokens before and after it leave of a text.
  [[nodiscard]] std::string_view between(std::optional<Token> before, std::string_view text,
                                         std::optional<Token> after) const;

 private:
  std::vector<Token> strip_left_;  ///< Ascending.
  std::vector<Token> strip_right_;
};

}  // namespace kamerton
