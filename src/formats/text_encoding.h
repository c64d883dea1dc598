#pragma once

#include <string>
#include <string_view>

namespace kamerton {

/// UTF-8 with LF line ends, from text with any line ends. A byte-order mark names the encoding, and
/// without one it is UTF-8. Throws FileError, naming `source`, for bytes that are not such text.
std::string decode_text(std::string_view bytes, std::string_view source);

}  // namespace kamerton
