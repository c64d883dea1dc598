#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace kamerton {

/// Recognises the tokens that end a turn, a text or a filled gap, since many files name only one of
/// theirs. A well-known spelling is not enough: "</s>" is a piece of HTML to Qwen and to Gemma.
class EndMarkers {
 public:
  explicit EndMarkers(const Metadata& metadata);

  /// True if the spelling is well known, and the token's kind or the model's use of it agrees.
  [[nodiscard]] bool includes(Token token, std::string_view spelling, TokenKind kind) const;

 private:
  std::optional<std::int64_t> eos_;
  std::vector<std::string_view> in_template_;
  std::vector<std::string_view> unmerged_;  ///< No merge makes these, so no text can become one.
};

}  // namespace kamerton
