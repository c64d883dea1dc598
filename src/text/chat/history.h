#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"

namespace kamerton {

/// Joins two texts of a message, with a blank line if neither is empty.
void append_paragraph(std::string& text, std::string_view more);

/// The histories that a template rejects, reorders or loses a part of. Clients resend their history
/// with every request, so one that cannot be rendered would end the session.
struct TemplateQuirks {
  bool lacks_developer = false;
  bool lacks_leading_system = false;
  bool lacks_late_system = false;
  bool needs_user_last_for_system = false;  ///< It puts the system message in the last turn.
  bool needs_user = false;
  bool needs_user_first = false;
  bool needs_turns = false;  ///< The user and the assistant must alternate.
  bool needs_reply_text = false;
  bool needs_single_calls = false;
  bool needs_call_before_result = false;
  bool needs_one_text_before_call = false;  ///< Content or reasoning, but not both.
  bool needs_short_ids = false;             ///< Nine letters or digits.
};

/// A template's prompt for some messages, or nothing if it rejects them.
using TrialRenderer = std::function<std::optional<std::string>(const std::vector<ChatMessage>&)>;

/// Finds all but `lacks_developer`, by trying short histories.
TemplateQuirks find_quirks(const TrialRenderer& render);

/// The nearest history that such a template renders whole. Changes are made where they stand, so
/// that the prompt before them, and its cache, stay as they were. Attachments keep their order.
std::vector<ChatMessage> adapt_history(std::vector<ChatMessage> messages,
                                       const TemplateQuirks& quirks);

}  // namespace kamerton
