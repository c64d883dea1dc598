#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"
#include "text/jinja/value.h"

/// The parts of a conversation as a template's values, with their text marked as the user's. These
/// functions throw ArgumentError for bad JSON.
namespace kamerton {

/// `calls_in_content` also spells a message's calls after its text, as LFM writes them.
jinja::Value messages_value(const std::vector<ChatMessage>& messages, bool calls_in_content);
/// None, if there are no tools.
jinja::Value tools_value(const std::vector<std::string>& tools);
/// The dict of Conversation::template_arguments.
jinja::Value arguments_value(std::string_view json);

}  // namespace kamerton
