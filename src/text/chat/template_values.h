#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"
#include "text/jinja/value.h"

/// The parts of a conversation as a template's values, with their text marked as the user's. These
/// functions throw ArgumentError for bad JSON.
namespace kamerton {

/// How a template is given a message's content: as a string, or as a list of typed parts.
struct ContentForm {
  bool has_calls = false;   ///< A message's calls are spelt after its text, as LFM writes them.
  bool only_lists = false;  ///< Even text alone is a list.
  /// The roles whose attachments are parts, for which the template writes `placeholder`. Other
  /// roles have that in their text.
  std::set<Role> typed_roles;
  std::string_view placeholder;
};

jinja::Value messages_value(const std::vector<ChatMessage>& messages, const ContentForm& form);
/// None, if there are no tools.
jinja::Value tools_value(const std::vector<std::string>& tools);
/// The dict of Conversation::template_arguments.
jinja::Value arguments_value(std::string_view json);

}  // namespace kamerton
