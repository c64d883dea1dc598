#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kamerton::server {

std::string to_base64(std::string_view bytes);

/// Takes either alphabet, with or without padding and line breaks. Nothing for any other text.
std::optional<std::string> decode_base64(std::string_view text);

/// The same for base64 alone, or for a data URL that holds some.
std::optional<std::string> decode_data(std::string_view text);

}  // namespace kamerton::server
