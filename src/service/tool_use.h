#pragma once

#include <optional>

#include "service/prompts.h"
#include "text/tools/tool_call_parser.h"

namespace kamerton {

/// Makes `options` enforce their tool choice, and returns the parser of the reply's calls if it may
/// hold any. Throws ArgumentError.
std::optional<ToolCallParser> prepare_tools(const PromptEncoder& encoder,
                                            const Tokenizer& tokenizer, const Prompt& prompt,
                                            ReplyOptions& options);

}  // namespace kamerton
