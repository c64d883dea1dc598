#include "text/tools/plain_tools.h"

#include <fmt/format.h>

#include <algorithm>
#include <random>
#include <span>
#include <utility>

#include "base/error.h"
#include "text/chat/attachments.h"
#include "text/chat/history.h"
#include "text/tools/deepseek_prompt.h"
#include "text/tools/values.h"

namespace kamerton {
namespace {

std::string spell_call(std::string_view quoted_name, std::string_view arguments) {
  return fmt::format("<tool_call>\n{{\"name\": {}, \"arguments\": {}}}\n</tool_call>", quoted_name,
                     arguments.empty() ? "{}" : arguments);
}

std::string describe(std::span<const std::string> tools) {
  std::string text = "You can call these tools:\n";
  for (const std::string& tool : tools) {
    text += tool + '\n';
  }
  return text + "\nTo call one, write this, and wait for its <tool_response>:\n" +
         spell_call("\"the tool's name\"", R"({"a parameter": "its value"})");
}

ChatMessage spell_message(const ChatMessage& message) {
  if (message.role == Role::tool) {
    ChatMessage response{.content = message.content, .attachments = message.attachments};
    enclose_content(response, "<tool_response>\n", "\n</tool_response>");
    return response;
  }
  ChatMessage plain = message;
  for (const ToolCall& call : std::exchange(plain.tool_calls, {})) {
    append_paragraph(plain.content, spell_call(tools::quote(call.name), call.arguments));
  }
  return plain;
}

bool involves_tools(const Conversation& conversation) {
  return !conversation.tools.empty() ||
         std::ranges::any_of(conversation.messages, [](const ChatMessage& message) {
           return message.role == Role::tool || !message.tool_calls.empty();
         });
}

void append_to_system(std::vector<ChatMessage>& messages, std::string_view text) {
  const Role first = messages.empty() ? Role::user : messages.front().role;
  if (first != Role::system && first != Role::developer) {
    messages.insert(messages.begin(), {.role = Role::system});
  }
  append_paragraph(messages.front().content, text);
}

Conversation spell_out_tools(const Conversation& conversation) {
  Conversation plain{.template_arguments = conversation.template_arguments,
                     .end = conversation.end,
                     .placeholder = conversation.placeholder};
  std::vector<ChatMessage>& messages = plain.messages;
  for (const ChatMessage& original : conversation.messages) {
    ChatMessage message = spell_message(original);
    // Such templates often insist that the user and the assistant take turns.
    if (message.role == Role::user && !messages.empty() && messages.back().role == Role::user) {
      append_content(messages.back(), message);
    } else {
      messages.push_back(std::move(message));
    }
  }
  if (!conversation.tools.empty()) {
    append_to_system(messages, describe(conversation.tools));
  }
  return plain;
}

/// Puts the `parts`, in order, where the prompt has the `tag`.
MarkedText fill_in(const MarkedText& prompt, std::string_view tag,
                   std::span<const MarkedText> parts) {
  MarkedText filled;
  std::size_t done = 0;
  for (const MarkedText& part : parts) {
    const std::size_t found = prompt.text().find(tag, done);
    if (found == std::string::npos) {
      throw ArgumentError(
          "the chat template leaves out a message that has tools or calls; use the model's own "
          "template");
    }
    filled.append(prompt.slice(done, found));
    filled.append(part);
    done = found + tag.size();
  }
  filled.append(prompt.slice(done, prompt.text().size()));
  return filled;
}

/// The published template lists no tools, and takes no arguments but a string. What replaces those
/// parts has markup, which no message can hold, so a tag that no request can guess holds its place.
MarkedText render_for_deepseek(const ChatTemplate& chat, Conversation conversation) {
  std::random_device random;
  const std::string tag = fmt::format("[{:08x}{:08x}]", random(), random());
  std::vector<MarkedText> parts;
  if (!conversation.tools.empty()) {
    parts.push_back(deepseek::describe_tools(std::exchange(conversation.tools, {})));
    append_to_system(conversation.messages, tag);
  }
  for (ChatMessage& message : conversation.messages) {
    if (!message.tool_calls.empty()) {
      parts.push_back(deepseek::spell_calls(message));
      message.tool_calls.clear();
      message.content += tag;
    }
  }
  return fill_in(chat.render(conversation), tag, parts);
}

}  // namespace

MarkedText render_with_tools(const ChatTemplate& chat, const Conversation& conversation) {
  if (chat.tool_source() || !involves_tools(conversation)) {
    return chat.render(conversation);
  }
  return tool_format_of(chat) == ToolFormat::deepseek_v31
             ? render_for_deepseek(chat, conversation)
             : chat.render(spell_out_tools(conversation));
}

ToolFormat tool_format_of(const ChatTemplate& chat) {
  if (const auto source = chat.tool_source()) {
    return detect_tool_format(*source).value_or(ToolFormat::hermes);
  }
  // DeepSeek's templates list no tools, but their models may answer in their own tokens.
  const ToolFormat own = detect_tool_format(chat.source()).value_or(ToolFormat::hermes);
  return own == ToolFormat::deepseek || own == ToolFormat::deepseek_v31 ? own : ToolFormat::hermes;
}

}  // namespace kamerton
