#pragma once

#include "text/chat/conversation.h"

namespace kamerton {

/// Whether a conversation offers a tool, or holds a call or a result.
bool involves_tools(const Conversation& conversation);

/// The same conversation for a template that knows no tools: the system message describes them,
/// calls are an assistant's text in the Hermes format, and results are a user's.
Conversation spell_out_tools(const Conversation& conversation);

}  // namespace kamerton
