#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace kamerton {

/// The bytes in the well-formed UTF-8 code point that `text` starts with, or 0 if there is none.
std::size_t utf8_code_point_length(std::string_view text);

/// The bytes in the longest well-formed start of `text`.
std::size_t valid_utf8_length(std::string_view text);

/// `bytes` with U+FFFD for each maximal ill-formed part, as Unicode recommends and browsers do.
std::string repair_utf8(std::string_view bytes);

/// `repair_utf8` for bytes that arrive in parts: the text is the same wherever they are cut.
class Utf8Decoder {
 public:
  /// Appends whole code points to `text`, and holds back one that `bytes` leaves incomplete.
  void push(std::string_view bytes, std::string& text);

  /// Ends the stream: appends U+FFFD for a code point still held. The decoder can then be used
  /// again.
  void finish(std::string& text);

 private:
  std::string held_;  ///< At most three bytes, so it never allocates.
};

}  // namespace kamerton
