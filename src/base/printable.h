#pragma once

#include <string>
#include <string_view>

namespace kamerton {

/// `text` with nothing that a terminal would obey. Control characters but LF and tab, and bytes
/// that are not UTF-8, are spelled as in "\x1b". A CR before an LF is dropped, and so is one at the
/// end, since its LF may come with the next piece of a stream.
std::string printable(std::string_view text);

}  // namespace kamerton
