#pragma once

#include <span>

#include "text/grammar/grammar.h"
#include "text/tools/tool_set.h"

namespace kamerton {

/// Holds a reply to one call of one of the tools, or with `parallel` to one or more. Arguments
/// follow their tool's schema. Where a grammar cannot enforce a schema, any value will do instead.
/// Throws ArgumentError for a name that the format cannot carry.
Grammar tool_call_grammar(ToolFormat format, std::span<const Tool> tools, bool parallel);

}  // namespace kamerton
