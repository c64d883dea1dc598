#pragma once

#include <string>
#include <string_view>

namespace kamerton {

/// UTF-8 with LF line ends, from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and
/// any line ends. Throws FileError, naming `source`, for anything else.
std::string decode_text(std::string_view bytes, std::string_view source);

}  // namespace kamerton
