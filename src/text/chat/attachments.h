#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"
#include "text/marked_text.h"

namespace kamerton {

/// Adds an attachment after all that the message has so far.
void attach(ChatMessage& message, Attachment attachment);

/// Adds the content and attachments of `more`, after a blank line if both have text.
void append_content(ChatMessage& message, const ChatMessage& more);

/// Puts text before and after a message's content and attachments.
void enclose_content(ChatMessage& message, std::string_view before, std::string_view after);

/// The content, cut at each attachment. So there is one more text than attachments.
std::vector<std::string_view> texts_around_attachments(const ChatMessage& message);

/// In order.
std::vector<const Attachment*> attachments_of(const std::vector<ChatMessage>& messages);

/// Where each copy of `placeholder` starts, of those that have none of the user's bytes.
std::vector<std::size_t> find_placeholders(const MarkedText& prompt, std::string_view placeholder);

}  // namespace kamerton
