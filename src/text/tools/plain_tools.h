#pragma once

#include "text/chat/chat_template.h"
#include "text/tools/tool_set.h"

namespace kamerton {

/// As ChatTemplate::render, even if the template knows no tools. Then the system message describes
/// them, calls are an assistant's text in the Hermes format, and results are a user's.
/// DeepSeek V3.1 gets its own description and format.
MarkedText render_with_tools(const ChatTemplate& chat, const Conversation& conversation);

/// How a model that is given such a prompt writes its calls.
ToolFormat tool_format_of(const ChatTemplate& chat);

}  // namespace kamerton
