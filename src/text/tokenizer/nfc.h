#pragma once

#include <string>
#include <string_view>

namespace kamerton {

/// Unicode's Normalization Form C of `text`, which must be valid UTF-8.
std::string to_nfc(std::string_view text);

}  // namespace kamerton
