#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/grammar/grammar.h"

namespace kamerton::fuzz {

/// A text of the grammar, drawn as `seed` decides, or nothing if it does not end soon. Requires the
/// matcher to agree with its own masks, however the text is cut into tokens. Throws ArgumentError
/// for a grammar that is too ambiguous.
std::optional<std::string> draw_text(const Grammar& grammar, std::string_view seed);

}  // namespace kamerton::fuzz
