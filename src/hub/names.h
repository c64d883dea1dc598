#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace kamerton::hub {

constexpr bool is_alphanumeric(char letter) {
  return (letter >= '0' && letter <= '9') || (letter >= 'a' && letter <= 'z') ||
         (letter >= 'A' && letter <= 'Z');
}

/// `text` without blanks at either end.
std::string_view trim(std::string_view text);

/// Changes only ASCII letters.
std::string upper_case(std::string_view text);

/// `wanted` must not be empty.
std::string replace_all(std::string_view text, std::string_view wanted,
                        std::string_view replacement);

/// "a, b, c".
std::string join(std::span<const std::string> names);

/// 7 for "blk.7.attn_q.weight".
std::optional<std::int64_t> layer_of(std::string_view tensor_name);

}  // namespace kamerton::hub
