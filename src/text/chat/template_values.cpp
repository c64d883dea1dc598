#include "text/chat/template_values.h"

#include <array>
#include <utility>

#include "base/error.h"
#include "text/chat/attachments.h"
#include "text/jinja/code_points.h"
#include "text/jinja/json.h"
#include "text/jinja/template.h"

namespace kamerton {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

constexpr std::array<std::string_view, 5> role_names{"system", "developer", "user", "assistant",
                                                     "tool"};

constexpr std::string_view lfm_calls =
    "<|tool_call_start|>[{% for call in tool_calls %}{{ call.function.name }}("
    "{% for key, value in call.function.arguments.items() %}"
    "{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}{% endfor %})"
    "{{ '' if loop.last else ', ' }}{% endfor %}]<|tool_call_end|>";

Value users(std::string_view text) {
  return Value::string(text, Origin::user);
}

Value parse_object(std::string_view json, std::string_view name) {
  Value value = jinja::parse_json(json, Origin::user, name);
  if (!value.is(Value::Kind::dict)) {
    throw ArgumentError("{} must be a JSON object, not {}", name, value.description());
  }
  return value;
}

/// Templates need an object. A history may hold a call that was cut off, and must still render.
Value call_arguments_value(std::string_view json) {
  Dict wrapper;
  if (!jinja::strip_left(json).empty()) {
    try {
      return parse_object(json, "a tool call");
    } catch (const ArgumentError&) {
      wrapper.set("arguments", users(json));
    }
  }
  return Value(std::move(wrapper));
}

void set_unless_empty(Dict& dict, std::string_view key, std::string_view text) {
  if (!text.empty()) {
    dict.set(key, users(text));
  }
}

Value call_value(const ToolCall& call) {
  Dict function;
  function.set("name", users(call.name));
  function.set("arguments", call_arguments_value(call.arguments));
  Dict dict;
  set_unless_empty(dict, "id", call.id);
  dict.set("type", Value::string("function"));
  dict.set("function", Value(std::move(function)));
  return Value(std::move(dict));
}

Value part_value(std::string_view type, const MarkedText* text = nullptr) {
  Dict part;
  part.set("type", Value::string(type));
  if (text != nullptr) {
    part.set("text", Value::string(*text));
  }
  return Value(std::move(part));
}

/// `ending` follows the message's own text.
Value content_value(const ChatMessage& message, const MarkedText& ending, const ContentForm& form) {
  const bool typed = !message.attachments.empty() && form.typed_roles.contains(message.role);
  const std::vector<std::string_view> texts = texts_around_attachments(message);
  List parts;
  MarkedText text(texts.front(), Origin::user);
  for (std::size_t index = 0; index < message.attachments.size(); ++index) {
    if (typed) {
      if (const MarkedText before = std::exchange(text, {}); !before.text().empty()) {
        parts.push(part_value("text", &before));
      }
      parts.push(
          part_value(message.attachments[index].kind == MediaKind::image ? "image" : "audio"));
    } else {
      text.append(form.placeholder, Origin::markup);
    }
    text.append(texts[index + 1], Origin::user);
  }
  text.append(ending);
  if (!typed && !form.only_lists) {
    return Value::string(text);
  }
  if (!typed || !text.text().empty()) {
    parts.push(part_value("text", &text));
  }
  return Value(std::move(parts));
}

Value message_value(const ChatMessage& message, const ContentForm& form) {
  Dict dict;
  dict.set("role", Value::string(role_names.at(static_cast<std::size_t>(message.role))));
  dict.set("content", content_value(message, {}, form));
  set_unless_empty(dict, "reasoning_content", message.reasoning);
  set_unless_empty(dict, "thinking", message.reasoning);
  set_unless_empty(dict, "tool_call_id", message.tool_call_id);
  set_unless_empty(dict, "name", message.name);
  if (!message.tool_calls.empty()) {
    List calls;
    for (const ToolCall& call : message.tool_calls) {
      calls.push(call_value(call));
    }
    dict.set("tool_calls", Value(std::move(calls)));
    if (form.has_calls) {
      const MarkedText spelt =
          jinja::Template(lfm_calls, "the template for LFM's calls").render(dict);
      dict.set("content", content_value(message, spelt, form));
    }
  }
  return Value(std::move(dict));
}

}  // namespace

Value messages_value(const std::vector<ChatMessage>& messages, const ContentForm& form) {
  List list;
  for (const ChatMessage& message : messages) {
    list.push(message_value(message, form));
  }
  return Value(std::move(list));
}

Value tools_value(const std::vector<std::string>& tools) {
  List list;
  for (const std::string& tool : tools) {
    list.push(parse_object(tool, fmt::format("tools[{}]", list.items().size())));
  }
  return tools.empty() ? Value::none() : Value(std::move(list));
}

Value arguments_value(std::string_view json) {
  return json.empty() ? Value(Dict()) : parse_object(json, "chat_template_kwargs");
}

}  // namespace kamerton
