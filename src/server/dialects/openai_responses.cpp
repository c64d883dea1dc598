#include <array>
#include <map>
#include <set>

#include "formats/diagnosis.h"
#include "server/chat_content.h"
#include "server/chat_reading.h"
#include "server/chat_tools.h"
#include "server/dialects/routes.h"
#include "server/reply.h"

namespace kamerton::server::openai {
namespace {

/// What a call's item says of its tool, beyond the name.
struct ToolKinds {
  std::map<std::string, std::string> namespaces;  ///< Of those that are in one.
  std::set<std::string> custom;
};

/// An assistant's reasoning, text and calls are items of their own here, but one turn to the model.
ChatMessage& assistant_turn(std::vector<ChatMessage>& messages) {
  if (messages.empty() || messages.back().role != Role::assistant) {
    messages.push_back({.role = Role::assistant});
  }
  return messages.back();
}

void read_item(const Call& call, const Field& item, std::vector<ChatMessage>& messages) {
  const std::string type = item["type"].text_or("message");
  if (type == "reasoning") {
    assistant_turn(messages).reasoning += read_text(item.first_of({"content", "summary"}));
  } else if (type == "function_call") {
    assistant_turn(messages).tool_calls.push_back(
        {item["call_id"].text(), item["name"].text(), read_arguments(item["arguments"])});
  } else if (type == "custom_tool_call") {
    assistant_turn(messages).tool_calls.push_back(
        {item["call_id"].text(), item["name"].text(), read_custom_arguments(item["input"])});
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    messages.push_back({.role = Role::tool, .tool_call_id = item["call_id"].text()});
    read_tool_result(call, item["output"], messages.back());
  } else if (type.ends_with("_call") || type.ends_with("_output")) {
    // The use of a tool that only OpenAI's models have, in an earlier part of the session.
    note_unused("an item of type", type);
  } else if (type != "message") {
    item["type"].reject(fmt::format(
        "is {}, but must be a message, reasoning, or a tool's call or output", quote(type)));
  } else if (const Role role = read_role(item["role"]); role == Role::assistant) {
    assistant_turn(messages).content += read_text(item["content"]);
  } else {
    messages.push_back({.role = role});
    read_content(call, item["content"], messages.back());
  }
}

void read_tools(const Field& list, std::vector<std::string>& tools, ToolKinds& kinds) {
  for (const Field& entry : list.items()) {
    const bool is_group = entry["type"].text() == "namespace";
    for (const Field& tool : is_group ? entry["tools"].items() : std::vector{entry}) {
      if (const std::string& type = tool["type"].text(); type == "function") {
        tools.push_back(read_tool(tool, "parameters"));
      } else if (type == "custom") {
        tools.push_back(read_custom_tool(tool));
        kinds.custom.insert(tool["name"].text());
      } else {
        note_unused("a tool of type", type);
        continue;
      }
      if (is_group) {
        kinds.namespaces.emplace(tool["name"].text(), entry["name"].text());
      }
    }
  }
}

void refuse_hosted_features(const Field& body) {
  refuse_fields(body, {"previous_response_id", "conversation", "prompt"},
                "the server stores nothing, so send the whole history");
  refuse_fields(body, {"background"}, "the server stores nothing");
  refuse_fields(body, {"moderation"}, "the server has no model for it");
  constexpr std::string_view no_scores =
      "is not supported: ask /v1/chat/completions for `logprobs`";
  if (const Field count = body["top_logprobs"]; count && count.count(0) > 0) {
    count.reject(no_scores);
  }
  // The others are parts of items that no reply of ours has.
  for (const Field& part : body["include"].items()) {
    if (part.text() == "message.output_text.logprobs") {
      part.reject(no_scores);
    }
  }
  if (body["text"]["verbosity"]) {
    note_unused("the request field", "text.verbosity");
  }
}

class ResponseWriter final : public Writer {
 public:
  ResponseWriter(const Call& call, ToolKinds kinds)
      : kinds_(std::move(kinds)),
        head_{{"id", "resp_" + key_},
              {"object", "response"},
              {"created_at", unix_time()},
              {"model", call.model.name},
              {"store", false},
              {"parallel_tool_calls", call.body["parallel_tool_calls"].boolean_or(true)},
              {"tool_choice", echo(call.body["tool_choice"], "auto")},
              {"tools", echo(call.body["tools"], Array())}} {}

  Json whole(Replies replies) override {
    const Reply& reply = replies.front();
    Array output;
    for (std::size_t index = 0; index < reply.parts.size(); ++index) {
      output.add(item(reply, index, true));
    }
    const Usage& usage = reply.usage;
    return response(reply.cut_off() ? "incomplete" : "completed", output)
        .add("incomplete_details",
             reply.cut_off() ? Object{{"reason", "max_output_tokens"}} : Json())
        .add("usage",
             Object{{"input_tokens", usage.prompt_tokens},
                    {"input_tokens_details",
                     Object{{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
                    {"output_tokens", usage.generated_tokens},
                    {"output_tokens_details", Object{{"reasoning_tokens", usage.reasoning_tokens}}},
                    {"total_tokens", usage.prompt_tokens + usage.generated_tokens}})
        .add("timings", timings(usage));
  }

  std::string begin(const Reply& /*reply*/) override {
    const Object started{{"response", response("in_progress", {})}};
    const std::string events = event("created", started);
    return events + event("in_progress", started);
  }

  std::string open(const Reply& reply) override {
    const std::string events = item_event("output_item.added", reply, false);
    return events + part_event("content_part.added", reply);
  }

  std::string extend(const Reply& reply, std::string_view text) override {
    return is_custom(reply.parts.back()) ? "" : text_event(".delta", reply, "delta", text);
  }

  std::string close(const Reply& reply) override {
    const Part& part = reply.parts.back();
    std::string events;
    if (is_custom(part)) {
      // Its input is known once the arguments are whole.
      const std::string input = custom_input(part.text);
      events = event("custom_tool_call_input.delta", place(reply).add("delta", input));
      events += event("custom_tool_call_input.done", place(reply).add("input", input));
    } else {
      events = text_event(".done", reply, part.kind == Part::Kind::tool_call ? "arguments" : "text",
                          part.text);
    }
    events += part_event("content_part.done", reply);
    return events + item_event("output_item.done", reply, true);
  }

  std::string end(Replies replies) override {
    return event(replies.front().cut_off() ? "incomplete" : "completed",
                 {{"response", whole(replies)}});
  }

  std::string fail(const http::Fault& fault) override {
    const bool ours = fault.status >= http::Status::internal_error;
    const Object error{{"code", ours ? "server_error" : "invalid_prompt"},
                       {"message", fault.message}};
    return event("failed", {{"response", response("failed", {}).add("error", error)}});
  }

 private:
  static Json echo(const Field& field, const Json& fallback) {
    return field ? Json::verbatim(field.dump()) : fallback;
  }

  static Object content(const Part& part) {
    if (part.kind == Part::Kind::reasoning) {
      return {{"type", "reasoning_text"}, {"text", part.text}};
    }
    return {{"type", "output_text"}, {"text", part.text}, {"annotations", Array()}};
  }

  [[nodiscard]] bool is_custom(const Part& part) const {
    return part.kind == Part::Kind::tool_call && kinds_.custom.contains(part.tool);
  }

  [[nodiscard]] Object response(std::string_view status, const Array& output) const {
    return Object(head_).add("status", status).add("output", output);
  }

  [[nodiscard]] std::string item_id(const Reply& reply, std::size_t index) const {
    constexpr std::array prefixes{"rs", "msg", "fc"};
    return fmt::format("{}_{}{}", prefixes.at(static_cast<std::size_t>(reply.parts[index].kind)),
                       key_, index);
  }

  [[nodiscard]] Object item(const Reply& reply, std::size_t index, bool done) const {
    const Part& part = reply.parts[index];
    const bool cut_off = index + 1 == reply.parts.size() && reply.cut_off();
    const char* status = cut_off ? "incomplete" : "completed";
    Object object{{"id", item_id(reply, index)}, {"status", done ? status : "in_progress"}};
    if (part.kind == Part::Kind::tool_call) {
      if (const auto found = kinds_.namespaces.find(part.tool); found != kinds_.namespaces.end()) {
        object.add("namespace", found->second);
      }
      object.add("call_id", part.call_id).add("name", part.tool);
      return is_custom(part)
                 ? object.add("type", "custom_tool_call").add("input", custom_input(part.text))
                 : object.add("type", "function_call").add("arguments", part.text);
    }
    object.add("content", done ? Array().add(content(part)) : Array());
    return part.kind == Part::Kind::reasoning
               ? object.add("type", "reasoning").add("summary", Array())
               : object.add("type", "message").add("role", "assistant");
  }

  std::string event(std::string_view name, Object data) {
    const std::string type = fmt::format("response.{}", name);
    return http::event(data.add("type", type).add("sequence_number", sequence_++), type);
  }

  std::string item_event(std::string_view name, const Reply& reply, bool done) {
    const std::size_t index = reply.parts.size() - 1;
    return event(name, {{"output_index", index}, {"item", item(reply, index, done)}});
  }

  [[nodiscard]] Object place(const Reply& reply) const {
    const std::size_t index = reply.parts.size() - 1;
    return {{"item_id", item_id(reply, index)}, {"output_index", index}};
  }

  std::string part_event(std::string_view name, const Reply& reply) {
    const Part& part = reply.parts.back();
    return part.kind == Part::Kind::tool_call
               ? ""
               : event(name, place(reply).add("content_index", 0).add("part", content(part)));
  }

  std::string text_event(const std::string& suffix, const Reply& reply, std::string_view key,
                         std::string_view text) {
    const Part& part = reply.parts.back();
    Object data = place(reply).add(key, text);
    if (part.kind == Part::Kind::tool_call) {
      return event("function_call_arguments" + suffix, data.add("name", part.tool));
    }
    data.add("content_index", 0);
    return part.kind == Part::Kind::reasoning
               ? event("reasoning_text" + suffix, data)
               : event("output_text" + suffix, data.add("logprobs", Array()));
  }

  ToolKinds kinds_;
  std::string key_ = new_id("");
  Object head_;
  int sequence_ = 0;
};

Conversation read_response_input(const Call& call, ToolKinds& kinds) {
  const Field& body = call.body;
  refuse_hosted_features(body);
  Conversation conversation;
  if (const std::string instructions = body["instructions"].text_or(""); !instructions.empty()) {
    conversation.messages.push_back({.role = Role::system, .content = instructions});
  }
  if (const Field input = body["input"]; input.is_list()) {
    for (const Field& item : input.items()) {
      read_item(call, item, conversation.messages);
    }
  } else {
    conversation.messages.push_back({.role = Role::user, .content = input.text()});
  }
  read_tools(body["tools"], conversation.tools, kinds);
  complete_conversation(call, conversation);
  return conversation;
}

}  // namespace

void response_input_tokens(const Call& call) {
  ToolKinds kinds;
  count_input_tokens(call, read_response_input(call, kinds));
}

void responses(const Call& call) {
  const Field& body = call.body;
  ToolKinds kinds;
  Request request{read_response_input(call, kinds),
                  read_chat_options(call, body["text"]["format"])};
  request.reply.tool_choice = read_tool_choice(body);
  answer(call, {&request, 1}, std::make_unique<ResponseWriter>(call, std::move(kinds)));
}

}  // namespace kamerton::server::openai
