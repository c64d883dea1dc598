#pragma once

#include <string>
#include <vector>

#include "text/chat/conversation.h"
#include "text/marked_text.h"

/// DeepSeek V3.1's model card gives these parts of a prompt, and leaves them to the caller.
namespace kamerton::deepseek {

/// What follows the system message.
MarkedText describe_tools(const std::vector<std::string>& tools);

/// What follows the content of a message that has calls.
MarkedText spell_calls(const ChatMessage& message);

}  // namespace kamerton::deepseek
