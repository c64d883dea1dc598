#pragma once

#include <optional>
#include <span>
#include <string_view>

namespace kamerton::speech {

struct Language {
  std::string_view code;  ///< "de".
  std::string_view name;  ///< "german".
};

/// Whisper's languages, in the order of their tokens. Models before large-v3 lack the last.
std::span<const Language> languages();

/// The index of the language with this code or name, in either case.
std::optional<int> find_language(std::string_view code_or_name);

}  // namespace kamerton::speech
