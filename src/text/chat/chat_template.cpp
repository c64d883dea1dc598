#include "text/chat/chat_template.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "formats/gguf/metadata.h"
#include "text/chat/attachments.h"
#include "text/chat/harmony.h"
#include "text/chat/history.h"
#include "text/chat/reasoning_splitter.h"
#include "text/chat/template_arguments.h"
#include "text/chat/template_values.h"
#include "text/jinja/code_points.h"
#include "text/jinja/template.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton {
namespace {

using jinja::Dict;
using jinja::Value;

/// Shows where the last message's content ends, and by its space whether the template trims it.
/// Some templates look for this very text, which is the one `transformers` uses.
constexpr std::string_view continuation_tag = "CONTINUE_FINAL_MESSAGE_TAG ";

constexpr const char* probe_tool =
    R"({"type": "function", "function": {"name": "probe", "description": "",)"
    R"( "parameters": {"type": "object", "properties": {}}}})";

constexpr const char* probe_text = "Probe text";

/// A short history, whose message of that role has a text between two attachments.
std::vector<ChatMessage> history_with_attachments(Role role, MediaKind kind) {
  ChatMessage subject{role, probe_text};
  subject.attachments = {{.kind = kind}, {.kind = kind, .offset = subject.content.size()}};
  const ChatMessage question{Role::user, "Hello"};
  switch (role) {
    case Role::user:
      return {subject};
    case Role::assistant:
      return {question, subject, question};
    case Role::tool:
      subject.tool_call_id = "probe0000";
      subject.name = "probe";
      return {question, {Role::assistant, "", "", {{"probe0000", "probe", "{}"}}}, subject};
    case Role::system:
    case Role::developer:
      break;
  }
  return {subject, question};
}

/// LFM's earlier templates list the tools, but expect a message's calls in its content.
constexpr std::string_view lfm_tool_list = "List of tools: ";

/// Llama 3.1 takes the date as a variable, and otherwise believes that it is July 2024.
Value today() {
  static const jinja::Template date("{{ strftime_now('%d %b %Y') }}", "the template of the date");
  return Value::string(date.render({}));
}

/// Nothing if the template left the tag out.
std::optional<MarkedText> cut_at_continuation_tag(const MarkedText& prompt) {
  const std::string_view text = prompt.text();
  const std::size_t tag = text.rfind(jinja::strip_right(continuation_tag));
  if (tag == std::string_view::npos) {
    return std::nullopt;
  }
  const bool trimmed = !text.substr(tag).starts_with(continuation_tag);
  return prompt.slice(0, trimmed ? jinja::strip_right(text.substr(0, tag)).size() : tag);
}

/// Where the marker starts, if the template ends the prompt with it, white space aside.
std::optional<std::size_t> find_last_marker(const MarkedText& prompt, std::string_view marker) {
  const std::string_view text = jinja::strip_right(prompt.text());
  marker = jinja::strip_right(marker);
  const std::size_t markup = prompt.user_ranges().empty() ? 0 : prompt.user_ranges().back().end;
  if (!text.substr(std::min(markup, text.size())).ends_with(marker)) {
    return std::nullopt;
  }
  return text.size() - marker.size();
}

std::string spelling(const Tokenizer& tokenizer, std::optional<Token> token) {
  return token ? std::string(tokenizer.piece(*token)) : std::string();
}

}  // namespace

/// One Jinja template, and what trying it out showed about the conversations that it takes.
class ChatTemplate::Renderer {
 public:
  Renderer(std::string_view source, std::string name, const Tokenizer& tokenizer)
      : source_(source),
        template_(source, std::move(name)),
        bos_(spelling(tokenizer, tokenizer.bos())),
        eos_(spelling(tokenizer, tokenizer.eos())),
        text_form_{.has_calls = mentions(lfm_tool_list) && !mentions("tool_calls")} {
    if (const auto markers = find_reasoning_markers(tokenizer)) {
      open_reasoning_ = std::string(tokenizer.piece(markers->open)).append(markers->label);
      close_reasoning_ = tokenizer.piece(markers->close);
    }
    text_form_.only_lists = !shows_text({}) && shows_text({.only_lists = true});
    takes_tools_ = shows_tools();
    quirks_ = quirks_with({});
    tool_quirks_ = takes_tools_ ? quirks_with({probe_tool}) : quirks_;
    efforts_ = accepted_efforts();
  }

  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] bool takes_tools() const { return takes_tools_; }

  [[nodiscard]] MarkedText render(const Conversation& conversation) const {
    if (conversation.continues_reasoning()) {
      return continue_reasoning(conversation);
    }
    if (conversation.end == PromptEnd::continuation) {
      return continue_content(conversation);
    }
    MarkedText prompt = render_adapted(conversation.messages, conversation);
    // The template of a model that always reasons has no switch.
    if (find_last_marker(prompt, open_reasoning_) && forbids_reasoning(conversation)) {
      prompt.append("\n" + close_reasoning_ + "\n\n", Origin::markup);
    } else if (find_last_marker(prompt, harmony::reply_start) && forbids_reasoning(conversation)) {
      prompt.append(
          fmt::format("{}{}{}", harmony::analysis_header, harmony::end, harmony::reply_start),
          Origin::markup);
    }
    return prompt;
  }

 private:
  [[nodiscard]] MarkedText continue_content(const Conversation& conversation) const {
    std::vector<ChatMessage> messages = conversation.messages;
    if (messages.empty()) {
      throw ArgumentError("there is no message to continue; add one");
    }
    messages.back().content += continuation_tag;
    if (auto prompt = cut_at_continuation_tag(render_adapted(std::move(messages), conversation))) {
      return std::move(*prompt);
    }
    throw ArgumentError(
        "the chat template leaves out the last message's content, so it cannot be continued; "
        "end the conversation with a user's message");
  }

  [[nodiscard]] MarkedText continue_reasoning(Conversation conversation) const {
    const std::string reasoning = conversation.messages.back().reasoning;
    conversation.messages.back().reasoning += continuation_tag;
    if (auto prompt =
            cut_at_continuation_tag(render_adapted(conversation.messages, conversation))) {
      return std::move(*prompt);
    }
    // The template shows no reasoning, so it goes where a new reply's would.
    conversation.messages.pop_back();
    conversation.end = PromptEnd::new_reply;
    MarkedText prompt = render_adapted(conversation.messages, conversation);
    if (const auto closed = find_last_marker(prompt, close_reasoning_)) {
      prompt = prompt.slice(0, *closed);
    }
    if (!find_last_marker(prompt, open_reasoning_)) {
      prompt.append(open_reasoning_, Origin::markup);
    }
    prompt.append(reasoning, Origin::user);
    return prompt;
  }

  static bool forbids_reasoning(const Conversation& conversation) {
    const Value arguments = arguments_value(conversation.template_arguments);
    const Value* enabled = arguments.as_dict().find("enable_thinking");
    return enabled != nullptr && enabled->given() && !enabled->truth();
  }

  [[nodiscard]] MarkedText render_adapted(std::vector<ChatMessage> messages,
                                          const Conversation& setting) const {
    const TemplateQuirks& quirks = setting.tools.empty() ? quirks_ : tool_quirks_;
    messages = adapt_history(std::move(messages), quirks);
    const std::vector<const Attachment*> attachments = attachments_of(messages);
    MarkedText prompt = render_exactly(messages, setting, form_of(messages, setting));
    if (!attachments.empty() &&
        find_placeholders(prompt, setting.placeholder).size() != attachments.size()) {
      throw ArgumentError(
          "the chat template does not show each image or recording once; attach them to the "
          "user's messages");
    }
    return prompt;
  }

  [[nodiscard]] ContentForm form_of(const std::vector<ChatMessage>& messages,
                                    const Conversation& setting) const {
    ContentForm form = text_form_;
    form.placeholder = setting.placeholder;
    std::set<Role> tried;
    for (const ChatMessage& message : messages) {
      if (!message.attachments.empty() && tried.insert(message.role).second &&
          writes_placeholders(message.role, message.attachments.front().kind, setting)) {
        form.typed_roles.insert(message.role);
      }
    }
    return form;
  }

  /// Whether the template shows all of a list of typed parts in a message of that role.
  [[nodiscard]] bool writes_placeholders(Role role, MediaKind kind,
                                         const Conversation& setting) const {
    ContentForm form = text_form_;
    form.typed_roles = {role};
    Conversation trial{.messages = history_with_attachments(role, kind)};
    if (!setting.tools.empty()) {
      trial.tools = {probe_tool};
    }
    const MarkedText prompt(try_render(trial.messages, trial, form).value_or(""), Origin::markup);
    return find_placeholders(prompt, setting.placeholder).size() == 2 &&
           prompt.text().find(probe_text) != std::string::npos;
  }

  /// Takes all but the messages from `setting`.
  [[nodiscard]] MarkedText render_exactly(const std::vector<ChatMessage>& messages,
                                          const Conversation& setting,
                                          const ContentForm& form) const {
    Dict variables;
    variables.set("messages", messages_value(messages, form));
    variables.set("tools", tools_value(setting.tools));
    variables.set("add_generation_prompt", Value::boolean(setting.end == PromptEnd::new_reply));
    variables.set("bos_token", Value::string(bos_));
    variables.set("eos_token", Value::string(eos_));
    const Value arguments = arguments_value(setting.template_arguments);
    for (const auto& [name, value] : arguments.as_dict().entries()) {
      if (variables.find(name) != nullptr) {
        throw ArgumentError("chat_template_kwargs cannot set '{}'; leave it out", name.bytes());
      }
      const bool is_effort = name.bytes() == "reasoning_effort" && value.is(Value::Kind::string);
      variables.set(name, is_effort
                              ? Value::string(nearest_effort(value.bytes(), efforts_), Origin::user)
                              : value);
    }
    if (variables.find("documents") == nullptr) {
      variables.set("documents", Value::none());
    }
    if (variables.find("date_string") == nullptr) {
      variables.set("date_string", today());
    }
    return template_.render(variables);
  }

  [[nodiscard]] std::optional<std::string> try_render(const std::vector<ChatMessage>& messages,
                                                      const Conversation& setting,
                                                      const ContentForm& form) const {
    try {
      return render_exactly(messages, setting, form).text();
    } catch (const ArgumentError&) {
      return std::nullopt;
    }
  }

  [[nodiscard]] bool shows_text(const ContentForm& form) const {
    const auto prompt = try_render({{Role::user, probe_text}}, {}, form);
    return prompt && prompt->find(probe_text) != std::string::npos;
  }

  [[nodiscard]] bool mentions(std::string_view text) const {
    return source_.find(text) != std::string::npos;
  }

  [[nodiscard]] bool quotes(std::string_view word) const {
    return mentions(fmt::format("'{}'", word)) || mentions(fmt::format("\"{}\"", word));
  }

  /// A template that raises an error for tools tells the client so itself.
  [[nodiscard]] bool shows_tools() const {
    const auto prompt = try_render({{Role::user, "Hello"}}, {.tools = {probe_tool}}, text_form_);
    return !prompt || prompt->find("probe") != std::string::npos;
  }

  [[nodiscard]] TemplateQuirks quirks_with(std::vector<std::string> tools) const {
    const Conversation setting{.tools = std::move(tools)};
    TemplateQuirks quirks = find_quirks([&](const std::vector<ChatMessage>& messages) {
      return try_render(messages, setting, text_form_);
    });
    quirks.lacks_developer = !quotes("developer");
    return quirks;
  }

  /// The levels that the template renders. Some check none and just print it, so a level beyond the
  /// usual three counts only if the source names it, or names no level at all.
  [[nodiscard]] std::vector<std::string_view> accepted_efforts() const {
    if (!mentions("reasoning_effort")) {
      return {};
    }
    const bool names_any =
        std::ranges::any_of(effort_levels, [&](std::string_view level) { return quotes(level); });
    std::vector<std::string_view> accepted;
    for (const std::string_view level : effort_levels) {
      const bool usual = level == "low" || level == "medium" || level == "high";
      const Conversation setting{
          .template_arguments =
              fmt::format(R"({{"enable_thinking": true, "reasoning_effort": "{}"}})", level)};
      if ((usual || !names_any || quotes(level)) &&
          try_render({{Role::user, "Hello"}}, setting, text_form_)) {
        accepted.push_back(level);
      }
    }
    return accepted;
  }

  std::string source_;
  jinja::Template template_;
  std::string bos_;
  std::string eos_;
  std::string open_reasoning_ = "<think>";
  std::string close_reasoning_ = "</think>";
  ContentForm text_form_;  ///< For messages with no attachments.
  bool takes_tools_ = false;
  TemplateQuirks quirks_;
  TemplateQuirks tool_quirks_;  ///< For a conversation with tools.
  std::vector<std::string_view> efforts_;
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
