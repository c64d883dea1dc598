#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace kamerton {

/// A closed set, because templates build control tokens out of a role's name.
enum class Role { system, developer, user, assistant, tool };

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  ///< A JSON object, as the model wrote it. It may be cut off.
};

enum class MediaKind { image, audio };

/// An image or a recording in a message.
struct Attachment {
  MediaKind kind = MediaKind::image;
  std::shared_ptr<const std::string> file;  ///< Its contents.
  std::string name;                         ///< For errors: "messages[2].content[0]", or a path.
  std::size_t offset = 0;                   ///< It comes before this byte of the content.
};

/// Apart from `content`, a template does not see a field that is empty.
struct ChatMessage {
  Role role = Role::user;
  std::string content;
  std::string reasoning;                ///< Of an assistant message.
  std::vector<ToolCall> tool_calls;     ///< Of an assistant message.
  std::string tool_call_id;             ///< Of a tool message: the call that it answers.
  std::string name;                     ///< Of a tool message: the tool.
  std::vector<Attachment> attachments;  ///< In order.
};

/// How a prompt ends.
enum class PromptEnd {
  new_reply,     ///< With the opening of an assistant turn.
  continuation,  ///< Right after the last message's content, for the model to go on with it.
  closed,        ///< With the end of the last turn.
};

struct Conversation {
  std::vector<ChatMessage> messages;
  /// Each a JSON object, such as {"type": "function", "function": {"name": ...}}.
  std::vector<std::string> tools;
  /// Empty, or a JSON object of further template variables: {"enable_thinking": false}.
  std::string template_arguments;
  PromptEnd end = PromptEnd::new_reply;
  /// What stands in the prompt for each attachment. The service sets it from its projector.
  std::string placeholder;

  /// Whether the prompt ends inside the last message's reasoning, which is all that it has so far.
  [[nodiscard]] bool continues_reasoning() const {
    if (end != PromptEnd::continuation || messages.empty()) {
      return false;
    }
    const ChatMessage& last = messages.back();
    return last.role == Role::assistant && !last.reasoning.empty() && last.content.empty() &&
           last.tool_calls.empty();
  }
};

}  // namespace kamerton
