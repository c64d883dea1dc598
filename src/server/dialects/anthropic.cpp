#include "server/chat_content.h"
#include "server/chat_reading.h"
#include "server/chat_tools.h"
#include "server/dialects/routes.h"
#include "server/reply.h"
#include "service/service.h"
#include "text/chat/attachments.h"

namespace kamerton::server::anthropic {
namespace {

/// A user's tool results become messages of their own, in front of the rest.
void read_message(const Call& call, const Field& field, std::vector<ChatMessage>& messages) {
  const Field content = field["content"];
  ChatMessage message{.role = read_role(field["role"])};
  const std::size_t start = messages.size();
  for (const Field& block : content.is_text() ? std::vector{content} : content.items()) {
    const std::string type = block.is_text() ? "text" : block["type"].text();
    if (type == "thinking") {
      message.reasoning += block["thinking"].text();
    } else if (type == "tool_use") {
      message.tool_calls.push_back(
          {block["id"].text(), block["name"].text(), read_arguments(block["input"])});
    } else if (type == "tool_result") {
      messages.push_back({.role = Role::tool, .tool_call_id = block["tool_use_id"].text()});
      read_tool_result(call, block["content"], messages.back());
      enclose_content(messages.back(), block["is_error"].boolean_or(false) ? "Error: " : "", "");
    } else if (type == "redacted_thinking" || type.ends_with("_tool_use") ||
               type.ends_with("_tool_result")) {
      // Anthropic's servers wrote these, in an earlier part of the session.
      note_unused("a block of type", type);
    } else {
      read_part(call, block, message);
    }
  }
  if (messages.size() == start || !message.content.empty() || !message.attachments.empty()) {
    messages.push_back(std::move(message));
  }
}

ToolChoice read_choice(const Field& body) {
  using Mode = ToolChoice::Mode;
  const Field field = body["tool_choice"];
  ToolChoice choice{.parallel = !field["disable_parallel_tool_use"].boolean_or(false),
                    .strict = has_strict_tool(body["tools"])};
  const std::string type = field ? field["type"].word({"auto", "any", "tool", "none"}) : "auto";
  if (type != "auto") {
    choice.mode = type == "none" ? Mode::none : Mode::required;
    choice.name = type == "tool" ? field["name"].text() : "";
  }
  return choice;
}

const char* stop_reason(FinishReason reason) {
  switch (reason) {
    case FinishReason::tool_calls:
      return "tool_use";
    case FinishReason::stop_string:
      return "stop_sequence";
    case FinishReason::max_tokens:
    case FinishReason::time_limit:
      return "max_tokens";
    case FinishReason::context_full:
      return "model_context_window_exceeded";
    default:
      return "end_turn";
  }
}

/// A call's input must be an object here, which one that was cut off is not.
Json tool_input(const std::string& arguments) {
  try {
    return Json::verbatim(Field::parse(arguments).dump());
  } catch (const ArgumentError&) {
    return Object();
  }
}

Object block(const Part& part) {
  if (part.kind == Part::Kind::tool_call) {
    return {{"type", "tool_use"},
            {"id", part.call_id},
            {"name", part.tool},
            {"input", tool_input(part.text)}};
  }
  if (part.kind == Part::Kind::reasoning) {
    return {{"type", "thinking"}, {"thinking", part.text}, {"signature", ""}};
  }
  return {{"type", "text"}, {"text", part.text}};
}

/// Anthropic's `input_tokens` leaves out those that were cached.
Object counts(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"output_tokens", usage.generated_tokens}};
}

Object& add_ending(Object& object, const Reply& reply) {
  return object.add("stop_reason", stop_reason(reply.reason))
      .add("stop_sequence", reply.stop_string.empty() ? Json() : Json(reply.stop_string));
}

std::string event(std::string_view type, Object data) {
  return http::event(data.add("type", type), type);
}

class MessageWriter final : public Writer {
 public:
  explicit MessageWriter(const ServedModel& model) : model_(model) {}

  Json whole(Replies replies) override {
    const Reply& reply = replies.front();
    Object object = message(reply);
    return add_ending(object, reply).add("timings", timings(reply.usage));
  }

  std::string begin(const Reply& reply) override {
    return event("message_start",
                 {{"message", message(reply).add("stop_reason", {}).add("stop_sequence", {})}});
  }

  std::string open(const Reply& reply) override {
    return event("content_block_start",
                 place(reply).add("content_block", block(reply.parts.back())));
  }

  std::string extend(const Reply& reply, std::string_view text) override {
    const Part::Kind kind = reply.parts.back().kind;
    if (kind == Part::Kind::tool_call) {
      return delta(reply, {{"type", "input_json_delta"}, {"partial_json", text}});
    }
    return kind == Part::Kind::reasoning
               ? delta(reply, {{"type", "thinking_delta"}, {"thinking", text}})
               : delta(reply, {{"type", "text_delta"}, {"text", text}});
  }

  std::string close(const Reply& reply) override {
    const bool signs = reply.parts.back().kind == Part::Kind::reasoning;
    return (signs ? delta(reply, {{"type", "signature_delta"}, {"signature", ""}}) : "") +
           event("content_block_stop", place(reply));
  }

  std::string finish(const Reply& reply) override {
    Object ending;
    return event("message_delta", {{"delta", add_ending(ending, reply)},
                                   {"usage", counts(reply.usage)},
                                   {"timings", timings(reply.usage)}}) +
           event("message_stop", {});
  }

  std::string fail(const http::Fault& fault) override { return http::event(fault.json(), "error"); }

 private:
  static Object place(const Reply& reply) { return {{"index", reply.parts.size() - 1}}; }

  static std::string delta(const Reply& reply, const Object& change) {
    return event("content_block_delta", place(reply).add("delta", change));
  }

  [[nodiscard]] Object message(const Reply& reply) const {
    Array content;
    for (const Part& part : reply.parts) {
      content.add(block(part));
    }
    return {{"id", id_},           {"type", "message"},
            {"role", "assistant"}, {"model", model_.name},
            {"content", content},  {"usage", counts(reply.usage)}};
  }

  const ServedModel& model_;
  std::string id_ = new_id("msg_");
};

}  // namespace

Conversation read_conversation(const Call& call) {
  const Field& body = call.body;
  Conversation conversation;
  for (const Field& message : body["messages"].items()) {
    read_message(call, message, conversation.messages);
  }
  if (std::string system = read_text(body["system"]);
      !system.empty() && !conversation.messages.empty()) {
    conversation.messages.insert(conversation.messages.begin(),
                                 {.role = Role::system, .content = std::move(system)});
  }
  for (const Field& tool : body["tools"].items()) {
    if (const std::string type = tool["type"].text_or("custom"); type == "custom") {
      conversation.tools.push_back(read_tool(tool, "input_schema"));
    } else {
      note_unused("a tool of type", type);
    }
  }
  complete_conversation(call, conversation);
  return conversation;
}

void messages(const Call& call) {
  const Field& body = call.body;
  refuse_fields(body, {"mcp_servers", "container"},
                "the server runs no tools; send them in `tools`");
  const Field format =
      body["output_format"] ? body["output_format"] : body["output_config"]["format"];
  Request request{read_conversation(call), read_chat_options(call, format)};
  request.reply.tool_choice = read_choice(body);
  try {
    answer(call, {&request, 1}, std::make_unique<MessageWriter>(call.model));
  } catch (const ContextOverflowError& overflow) {
    // Claude Code compacts its history when it sees these very words.
    http::Fault fault = fault_from(std::current_exception());
    fault.message = fmt::format("prompt is too long: {} tokens > {} maximum; {}",
                                overflow.prompt_tokens(), overflow.context(), fault.message);
    call.exchange->respond(fault.response());
  }
}

void count_tokens(const Call& call) {
  call.respond(Object{{"input_tokens", call.model.service.encode(read_conversation(call)).size()}});
}

}  // namespace kamerton::server::anthropic
