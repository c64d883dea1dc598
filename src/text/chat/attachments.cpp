#include "text/chat/attachments.h"

#include <algorithm>
#include <utility>

#include "text/chat/history.h"

namespace kamerton {

void attach(ChatMessage& message, Attachment attachment) {
  attachment.offset = message.content.size();
  message.attachments.push_back(std::move(attachment));
}

void append_content(ChatMessage& message, const ChatMessage& more) {
  append_paragraph(message.content, more.content);
  for (const Attachment& attachment : more.attachments) {
    message.attachments.push_back(attachment);
    message.attachments.back().offset += message.content.size() - more.content.size();
  }
}

void enclose_content(ChatMessage& message, std::string_view before, std::string_view after) {
  message.content.insert(0, before).append(after);
  for (Attachment& attachment : message.attachments) {
    attachment.offset += before.size();
  }
}

std::vector<std::string_view> texts_around_attachments(const ChatMessage& message) {
  const std::string_view content = message.content;
  std::vector<std::string_view> texts;
  std::size_t begin = 0;
  for (const Attachment& attachment : message.attachments) {
    const std::size_t end = std::clamp(attachment.offset, begin, content.size());
    texts.push_back(content.substr(begin, end - begin));
    begin = end;
  }
  texts.push_back(content.substr(begin));
  return texts;
}

std::vector<const Attachment*> attachments_of(const std::vector<ChatMessage>& messages) {
  std::vector<const Attachment*> attachments;
  for (const ChatMessage& message : messages) {
    for (const Attachment& attachment : message.attachments) {
      attachments.push_back(&attachment);
    }
  }
  return attachments;
}

std::vector<std::size_t> find_placeholders(const MarkedText& prompt, std::string_view placeholder) {
  std::vector<std::size_t> starts;
  const auto search = [&](std::size_t begin, std::size_t end) {
    const std::string_view text = std::string_view(prompt.text()).substr(0, end);
    while (!placeholder.empty() &&
           (begin = text.find(placeholder, begin)) != std::string_view::npos) {
      starts.push_back(begin);
      begin += placeholder.size();
    }
  };
  std::size_t markup = 0;
  for (const MarkedText::Range& user : prompt.user_ranges()) {
    search(markup, user.begin);
    markup = user.end;
  }
  search(markup, prompt.text().size());
  return starts;
}

}  // namespace kamerton
