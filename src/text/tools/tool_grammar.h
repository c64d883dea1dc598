#pragma once

#include <span>

#include "text/grammar/grammar.h"
#include "text/tools/tool_set.h"

namespace kamerton {

/// Holds a reply to one call of one of the tools, or with `parallel` to one or more. Arguments
/// follow their tool's schema. A keyword that a grammar cannot enforce is left out.
/// Throws ArgumentError for a name that the format cannot carry.
Grammar tool_call_grammar(ToolFormat format, std::span<const Tool> tools, bool parallel);

/// The same calls, but optional, and after any text that opens none.
Grammar optional_call_grammar(ToolFormat format, std::span<const Tool> tools, bool parallel);

}  // namespace kamerton
