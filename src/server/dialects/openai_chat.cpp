#include "server/chat_reading.h"
#include "server/dialects/openai_choices.h"
#include "server/dialects/routes.h"
#include "server/reading.h"

namespace kamerton::server::openai {
namespace {

ChatMessage read_message(const Field& field) {
  ChatMessage message{.role = read_role(field["role"]),
                      .content = read_text(field["content"]),
                      .reasoning = field.first_of({"reasoning_content", "reasoning"}).text_or(""),
                      .tool_call_id = field["tool_call_id"].text_or(""),
                      .name = field["name"].text_or("")};
  for (const Field& call : field["tool_calls"].items()) {
    message.tool_calls.push_back({.id = call["id"].text_or(""),
                                  .name = call["function"]["name"].text(),
                                  .arguments = read_arguments(call["function"]["arguments"])});
  }
  return message;
}

Object describe_call(const Part& part) {
  return {{"id", part.call_id},
          {"type", "function"},
          {"function", Object{{"name", part.tool}, {"arguments", part.text}}}};
}

class ChatWriter final : public ChoiceWriter {
 public:
  ChatWriter(const Call& call, bool scores)
      : ChoiceWriter(call, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}, scores) {}

  std::string begin(const Reply& reply) override {
    return delta(reply, {{"role", "assistant"}, {"content", Json()}}, false);
  }

  std::string open(const Reply& reply) override {
    const Part& part = reply.parts.back();
    return part.kind == Part::Kind::tool_call ? call_delta(reply, describe_call(part), false) : "";
  }

  std::string extend(const Reply& reply, std::string_view text) override {
    const Part::Kind kind = reply.parts.back().kind;
    if (kind == Part::Kind::tool_call) {
      return call_delta(reply, {{"function", Object{{"arguments", text}}}}, true);
    }
    return delta(reply, {{kind == Part::Kind::content ? "content" : "reasoning_content", text}},
                 true);
  }

 private:
  std::string delta(const Reply& reply, const Object& change, bool has_text) {
    return chunk(reply, {{"delta", change}}, has_text);
  }

  std::string call_delta(const Reply& reply, Object call, bool has_text) {
    call.add("index", reply.parts.back().call_index);
    return delta(reply, {{"tool_calls", Array().add(call)}}, has_text);
  }

  Object whole_choice(const Reply& reply) override {
    std::vector<Json> calls;
    for (const Part& part : reply.parts) {
      if (part.kind == Part::Kind::tool_call) {
        calls.push_back(describe_call(part));
      }
    }
    const std::string content = reply.text_of(Part::Kind::content);
    Object message{{"role", "assistant"},
                   {"content", content.empty() && !calls.empty() ? Json() : Json(content)}};
    if (const std::string reasoning = reply.text_of(Part::Kind::reasoning); !reasoning.empty()) {
      message.add("reasoning_content", reasoning);
    }
    if (!calls.empty()) {
      message.add("tool_calls", Array::of(calls));
    }
    return {{"message", message}};
  }

  Object last_choice() override { return {{"delta", Object()}}; }

  Json scores(const Reply& reply, std::size_t first) override {
    return Object{{"content", scored_tokens(std::span(reply.tokens).subspan(first), tokenizer())}};
  }
};

}  // namespace

Conversation read_chat(const Call& call) {
  const Field& body = call.body;
  Conversation conversation;
  for (const Field& message : body["messages"].items()) {
    conversation.messages.push_back(read_message(message));
  }
  for (const Field& tool : body["tools"].items()) {
    conversation.tools.push_back(read_tool(tool["function"], "parameters"));
  }
  if (const Field functions = body["functions"]) {
    functions.reject("is not supported; send `tools`");
  }
  complete_conversation(call, read_effort(body["reasoning_effort"]), conversation);
  return conversation;
}

void chat_completions(const Call& call) {
  const Field& body = call.body;
  ReplyOptions options = read_options(call);
  read_format(body["response_format"], options);
  options.tool_choice = read_tool_choice(body);
  if (const Field format = body["reasoning_format"]) {
    options.split_reasoning = format.word({"none", "auto", "deepseek"}) != "none";
  }
  const bool scores = body["logprobs"].boolean_or(false);
  if (scores) {
    options.probabilities = read_rival_count(body["top_logprobs"]);
  }
  answer(call, make_requests(call, {read_chat(call)}, options),
         std::make_unique<ChatWriter>(call, scores));
}

}  // namespace kamerton::server::openai
