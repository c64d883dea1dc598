#include "server/chat_reading.h"

#include <algorithm>
#include <map>

#include "formats/diagnosis.h"

namespace kamerton::server {
namespace {

/// Some templates show which tool a result came from, but clients give only the call's id.
void name_tool_results(std::vector<ChatMessage>& messages) {
  std::map<std::string_view, std::string_view> tools;
  for (ChatMessage& message : messages) {
    for (const ToolCall& call : message.tool_calls) {
      tools[call.id] = call.name;
    }
    if (message.role == Role::tool && message.name.empty()) {
      message.name = tools[message.tool_call_id];
    }
  }
}

std::string template_arguments(const Call& call, std::optional<bool> thinking) {
  std::map<std::string, std::string> arguments;
  const auto merge = [&](const Field& object) {
    for (const auto& [name, value] : object.members()) {
      arguments[name] = value.dump();
    }
  };
  if (!call.model.template_arguments.empty()) {
    merge(Field::parse(call.model.template_arguments));
  }
  if (thinking) {
    arguments["enable_thinking"] = Json(*thinking).text();
  }
  merge(call.body["chat_template_kwargs"]);
  Object object;
  for (const auto& [name, value] : arguments) {
    object.add(name, Json::verbatim(value));
  }
  return object.text();
}

}  // namespace

void read_format(const Field& format, ReplyOptions& options) {
  if (!format || format["type"].word({"text", "json_object", "json_schema"}) == "text") {
    return;
  }
  const Field schema = (format["json_schema"] ? format["json_schema"] : format)["schema"];
  const bool any_object = !schema && format["type"].text() == "json_object";
  options.grammar =
      Grammar::from_json_schema(any_object ? R"({"type":"object"})" : schema.dump_object());
}

ToolChoice read_tool_choice(const Field& body) {
  using Mode = ToolChoice::Mode;
  ToolChoice choice{.parallel = body["parallel_tool_calls"].boolean_or(true)};
  const Field field = body["tool_choice"];
  if (field.is_object()) {
    choice.mode = Mode::required;
    choice.name = (field["function"] ? field["function"] : field)["name"].text();
  } else if (field && field.word({"auto", "none", "required"}) != "auto") {
    choice.mode = field.text() == "none" ? Mode::none : Mode::required;
  }
  return choice;
}

std::string read_text(const Field& content) {
  if (!content.is_list()) {
    return content.text_or("");
  }
  std::string text;
  for (const Field& part : content.items()) {
    text += (text.empty() ? "" : "\n") + read_text_part(part);
  }
  return text;
}

std::string read_text_part(const Field& part) {
  if (part.is_text()) {
    return part.text();
  }
  const std::string& type = part["type"].text();
  if (type == "refusal") {
    return part["refusal"].text();
  }
  if (type != "text" && !type.ends_with("_text")) {
    part.reject(fmt::format("is of type {}, but the model takes only text", quote(type)));
  }
  return part["text"].text();
}

Role read_role(const Field& role) {
  const std::initializer_list<std::string_view> names{"system", "developer", "user", "assistant",
                                                      "tool"};
  return static_cast<Role>(std::ranges::find(names, role.word(names)) - names.begin());
}

std::string read_arguments(const Field& arguments) {
  return arguments.is_object() ? arguments.dump() : arguments.text_or("{}");
}

std::string read_tool(const Field& tool, std::string_view schema_key) {
  const Field schema = tool[schema_key];
  const Object function{
      {"name", tool["name"].text()},
      {"description", tool["description"].text_or("")},
      {"parameters",
       Json::verbatim(schema ? schema.dump_object() : R"({"type":"object","properties":{}})")}};
  return Object{{"type", "function"}, {"function", function}}.text();
}

std::optional<bool> read_effort(const Field& effort) {
  return effort ? std::optional(effort.text() != "none") : std::nullopt;
}

void complete_conversation(const Call& call, std::optional<bool> thinking,
                           Conversation& conversation) {
  std::vector<ChatMessage>& messages = conversation.messages;
  if (messages.empty()) {
    throw ArgumentError("the request has no messages; send at least one");
  }
  name_tool_results(messages);
  if (!call.body["add_generation_prompt"].boolean_or(true)) {
    conversation.end = PromptEnd::closed;
  }
  const ChatMessage& last = messages.back();
  if (call.body["continue_final_message"].boolean_or(conversation.end == PromptEnd::new_reply &&
                                                     last.role == Role::assistant &&
                                                     last.tool_calls.empty())) {
    conversation.end = PromptEnd::continuation;
  }
  conversation.template_arguments = template_arguments(call, thinking);
}

}  // namespace kamerton::server
