#pragma once

#include <string_view>
#include <vector>

#include "text/chat/harmony.h"
#include "text/grammar/grammar.h"

/// In the Harmony format, a grammar covers the headers of a reply's messages too.
namespace kamerton {

/// `content` as the reply's last message, from its channel on.
Grammar in_final_message(const Grammar& content);
/// The same for any text.
Grammar any_final_message();

/// `message` after an optional one of reasoning, for a reply that stands in a header or in that
/// reasoning. A matcher is given neither the reasoning's text nor the token that ends it.
Grammar after_analysis(const Grammar& message, HarmonyReader::Part part);

/// Any texts that such a grammar may hold as control tokens.
std::vector<std::string_view> harmony_markers();

}  // namespace kamerton
