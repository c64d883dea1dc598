#include "text/chat/chat_template.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "formats/gguf/metadata.h"
#include "text/jinja/json.h"
#include "text/jinja/letters.h"
#include "text/jinja/template.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

using jinja::Dict;
using jinja::List;
using jinja::Value;

constexpr std::array<std::string_view, 5> role_names{"system", "developer", "user", "assistant",
                                                     "tool"};

/// Shows where the last message's content ends, and by its space whether the template trims it.
/// Some templates look for this very text, which is the one `transformers` uses.
constexpr std::string_view continuation_tag = "CONTINUE_FINAL_MESSAGE_TAG ";

constexpr const char* probe_tool =
    R"({"type": "function", "function": {"name": "probe", "description": "",)"
    R"( "parameters": {"type": "object", "properties": {}}}})";

/// LFM's earlier templates list the tools, but expect a message's calls in its content.
constexpr std::string_view lfm_tool_list = "List of tools: [";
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
Value arguments_value(std::string_view json) {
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
  function.set("arguments", arguments_value(call.arguments));
  Dict dict;
  set_unless_empty(dict, "id", call.id);
  dict.set("type", Value::string("function"));
  dict.set("function", Value(std::move(function)));
  return Value(std::move(dict));
}

Value message_value(const ChatMessage& message, bool calls_in_content) {
  Dict dict;
  dict.set("role", Value::string(role_names.at(static_cast<std::size_t>(message.role))));
  dict.set("content", users(message.content));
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
    if (calls_in_content) {
      MarkedText content(message.content, Origin::user);
      content.append(jinja::Template(lfm_calls, "the template for LFM's calls").render(dict));
      dict.set("content", Value::string(content));
    }
  }
  return Value(std::move(dict));
}

Value tools_value(const std::vector<std::string>& tools) {
  List list;
  for (const std::string& tool : tools) {
    list.push(parse_object(tool, fmt::format("tools[{}]", list.items().size())));
  }
  return tools.empty() ? Value::none() : Value(std::move(list));
}

MarkedText cut_at_continuation_tag(const MarkedText& prompt) {
  const std::string_view text = prompt.text();
  const std::size_t tag = text.rfind(jinja::strip_right(continuation_tag));
  if (tag == std::string_view::npos) {
    throw ArgumentError(
        "the chat template leaves out the last message's content, so it cannot be continued; "
        "end the conversation with a user's message");
  }
  const bool trimmed = !text.substr(tag).starts_with(continuation_tag);
  return prompt.slice(0, trimmed ? jinja::strip_right(text.substr(0, tag)).size() : tag);
}

std::string spelling(const Tokenizer& tokenizer, std::optional<Token> token) {
  return token ? std::string(tokenizer.piece(*token)) : std::string();
}

}  // namespace

/// One Jinja template, and what trying it out showed about the roles that it takes.
class ChatTemplate::Renderer {
 public:
  Renderer(std::string_view source, std::string name, const Tokenizer& tokenizer)
      : source_(source),
        template_(source, std::move(name)),
        bos_(spelling(tokenizer, tokenizer.bos())),
        eos_(spelling(tokenizer, tokenizer.eos())),
        calls_in_content_(source.find(lfm_tool_list) != std::string_view::npos &&
                          source.find("tool_calls") == std::string_view::npos),
        insists_on_turns_(shows({Role::user}) && !shows({Role::user, Role::user})),
        takes_leading_system_(shows({Role::system, Role::user})),
        takes_late_system_(shows({Role::user, Role::assistant, Role::system, Role::user})),
        takes_developer_(source.find("'developer'") != std::string_view::npos ||
                         source.find("\"developer\"") != std::string_view::npos),
        takes_tools_(shows_tools()) {}

  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] bool takes_tools() const { return takes_tools_; }

  [[nodiscard]] MarkedText render(const Conversation& conversation) const {
    std::vector<ChatMessage> messages = adapt_roles(conversation.messages);
    if (conversation.end != PromptEnd::continuation) {
      return render(messages, conversation);
    }
    if (messages.empty()) {
      throw ArgumentError("there is no message to continue; add one");
    }
    messages.back().content += continuation_tag;
    return cut_at_continuation_tag(render(messages, conversation));
  }

 private:
  [[nodiscard]] MarkedText render(const std::vector<ChatMessage>& messages,
                                  const Conversation& conversation) const {
    List list;
    for (const ChatMessage& message : messages) {
      list.push(message_value(message, calls_in_content_));
    }
    Dict variables;
    variables.set("messages", Value(std::move(list)));
    variables.set("tools", tools_value(conversation.tools));
    variables.set("add_generation_prompt",
                  Value::boolean(conversation.end == PromptEnd::new_reply));
    variables.set("bos_token", Value::string(bos_));
    variables.set("eos_token", Value::string(eos_));
    if (!conversation.template_arguments.empty()) {
      const Value extra = parse_object(conversation.template_arguments, "chat_template_kwargs");
      for (const auto& [name, value] : extra.as_dict().entries()) {
        if (variables.find(name) != nullptr) {
          throw ArgumentError("chat_template_kwargs cannot set '{}'; leave it out", name.bytes());
        }
        variables.set(name, value);
      }
    }
    if (variables.find("documents") == nullptr) {
      variables.set("documents", Value::none());
    }
    return template_.render(variables);
  }

  /// Whether a conversation of these roles renders, with every message in its place.
  [[nodiscard]] bool shows(std::initializer_list<Role> roles) const {
    std::vector<ChatMessage> messages;
    for (const Role role : roles) {
      messages.push_back({role, fmt::format("Probe{}", messages.size())});
    }
    // A template that is meant for tools may fail without any.
    for (const Conversation& setting : {Conversation(), Conversation{.tools = {probe_tool}}}) {
      try {
        const MarkedText prompt = render(messages, setting);
        std::size_t position = 0;
        for (const ChatMessage& message : messages) {
          position = prompt.text().find(message.content, position);
        }
        return position != std::string::npos;
      } catch (const ArgumentError&) {
        continue;
      }
    }
    return false;
  }

  /// A template that raises an error for tools tells the client so itself.
  [[nodiscard]] bool shows_tools() const {
    try {
      const MarkedText prompt = render({{Role::user, "Hello"}}, {.tools = {probe_tool}});
      return prompt.text().find("probe") != std::string::npos;
    } catch (const ArgumentError&) {
      return true;
    }
  }

  /// Instructions that the template would reject or drop become a user's words where they stand,
  /// so that the prompt before them, and its cache, stay as they were. A user who speaks out of
  /// turn is given one.
  [[nodiscard]] std::vector<ChatMessage> adapt_roles(
      const std::vector<ChatMessage>& messages) const {
    std::vector<ChatMessage> adapted;
    bool last_was_folded = false;
    for (ChatMessage message : messages) {
      if (message.role == Role::developer && !takes_developer_) {
        message.role = Role::system;
      }
      const bool taken = adapted.empty() ? takes_leading_system_ : takes_late_system_;
      const bool folded = instructs(message.role) && !taken;
      const bool leading = adapted.size() == 1 && instructs(adapted.front().role);
      if (folded) {
        message.role = leading ? adapted.front().role : Role::user;
      }
      const bool needs_turn = insists_on_turns_ && message.role == Role::user;
      if (needs_turn && !adapted.empty() && adapted.back().role == Role::tool) {
        adapted.push_back({Role::assistant, "OK."});
      }
      const bool joins = !adapted.empty() && adapted.back().role == message.role;
      if (joins && (folded || last_was_folded || needs_turn)) {
        adapted.back().content += "\n\n" + message.content;
      } else {
        adapted.push_back(std::move(message));
      }
      last_was_folded = folded;
    }
    return adapted;
  }

  static bool instructs(Role role) { return role == Role::system || role == Role::developer; }

  std::string source_;
  jinja::Template template_;
  std::string bos_;
  std::string eos_;
  bool calls_in_content_;
  bool insists_on_turns_;
  bool takes_leading_system_;
  bool takes_late_system_;
  bool takes_developer_;
  bool takes_tools_;
};

ChatTemplate::ChatTemplate(std::string_view source, std::string name, const Tokenizer& tokenizer)
    : renderer_(std::make_shared<Renderer>(source, std::move(name), tokenizer)) {}

std::optional<ChatTemplate> ChatTemplate::from_model(const Metadata& metadata,
                                                     const Tokenizer& tokenizer) {
  const auto source = metadata.find<std::string_view>("tokenizer.chat_template");
  if (!source || source->empty()) {
    return std::nullopt;
  }
  ChatTemplate result(*source, "the chat template of " + metadata.source(), tokenizer);
  if (const auto for_tools = metadata.find<std::string_view>("tokenizer.chat_template.tool_use")) {
    result.tool_renderer_ = std::make_shared<Renderer>(
        *for_tools, "the tool template of " + metadata.source(), tokenizer);
  }
  return result;
}

MarkedText ChatTemplate::render(const Conversation& conversation) const {
  const bool for_tools = tool_renderer_ && !conversation.tools.empty();
  return (for_tools ? tool_renderer_ : renderer_)->render(conversation);
}

const std::string& ChatTemplate::source() const {
  return renderer_->source();
}

std::optional<std::string_view> ChatTemplate::tool_source() const {
  const Renderer& renderer = tool_renderer_ ? *tool_renderer_ : *renderer_;
  return renderer.takes_tools() ? std::optional<std::string_view>(renderer.source()) : std::nullopt;
}

}  // namespace kamerton
