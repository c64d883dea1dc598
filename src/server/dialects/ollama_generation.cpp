#include "server/chat_content.h"
#include "server/chat_reading.h"
#include "server/chat_tools.h"
#include "server/dialects/ollama_call.h"
#include "server/dialects/routes.h"
#include "server/reading.h"
#include "text/chat/template_arguments.h"

namespace kamerton::server::ollama {
namespace {

/// A chat's reply is in `message`, and a generation's at the top.
enum class Endpoint { chat, generate };

/// Some of a reply, or all of it.
struct Piece {
  std::string content;
  std::string thinking;
  std::vector<Json> tool_calls;
  std::span<const ScoredToken> tokens;
};

Object describe_piece(const Receipt& receipt, Endpoint endpoint, const Piece& piece, bool done) {
  Object reply = receipt.start();
  Object message{{"role", "assistant"}};
  Object& text = endpoint == Endpoint::chat ? message : reply;
  text.add(endpoint == Endpoint::chat ? "content" : "response", piece.content);
  if (!piece.thinking.empty()) {
    text.add("thinking", piece.thinking);
  }
  if (!piece.tool_calls.empty()) {
    text.add("tool_calls", Array::of(piece.tool_calls));
  }
  if (endpoint == Endpoint::chat) {
    reply.add("message", message);
  }
  return reply.add("done", done);
}

/// Arguments are an object here, so a call that was cut off inside them cannot be told.
void add_tool_call(const Part& part, Piece& piece) {
  try {
    const Object function{{"index", part.call_index},
                          {"name", part.tool},
                          {"arguments", Json::verbatim(Field::parse(part.text).dump())}};
    piece.tool_calls.push_back(Object{{"id", part.call_id}, {"function", function}});
  } catch (const ArgumentError&) {  // NOLINT(bugprone-empty-catch): `done_reason` says why.
  }
}

class LineWriter final : public Writer {
 public:
  LineWriter(const LoadedCall& loaded, Endpoint endpoint)
      : tokenizer_(loaded.call.model.tokenizer), receipt_(loaded.receipt), endpoint_(endpoint) {}

  Json whole(Replies replies) override {
    const Reply& reply = replies.front();
    Piece piece{.content = reply.text_of(Part::Kind::content),
                .thinking = reply.text_of(Part::Kind::reasoning),
                .tokens = reply.tokens};
    for (const Part& part : reply.parts) {
      if (part.kind == Part::Kind::tool_call) {
        add_tool_call(part, piece);
      }
    }
    return last(reply, piece);
  }

  std::string extend(const Reply& reply, std::string_view text) override {
    const Part::Kind kind = reply.parts.back().kind;
    Piece piece{.tokens = reply.new_tokens()};
    if (kind != Part::Kind::tool_call) {
      (kind == Part::Kind::content ? piece.content : piece.thinking) = text;
    } else if (piece.tokens.empty()) {
      return {};
    }
    return line(describe(piece, false));
  }

  std::string close(const Reply& reply) override {
    Piece piece;
    if (reply.parts.back().kind == Part::Kind::tool_call) {
      add_tool_call(reply.parts.back(), piece);
    }
    return piece.tool_calls.empty() ? "" : line(describe(piece, false));
  }

  std::string finish(const Reply& reply) override {
    return line(last(reply, {.tokens = reply.new_tokens()}));
  }

  std::string fail(const http::Fault& fault) override {
    return line(Object{{"error", fault.message}});
  }

 private:
  static std::string line(const Json& json) { return json.text() + '\n'; }

  [[nodiscard]] Object describe(const Piece& piece, bool done) const {
    Object object = describe_piece(receipt_, endpoint_, piece, done);
    return piece.tokens.empty() ? object
                                : object.add("logprobs", scored_tokens(piece.tokens, tokenizer_));
  }

  [[nodiscard]] Object last(const Reply& reply, const Piece& piece) const {
    Object object = describe(piece, true);
    object.add("done_reason", reply.cut_off() ? "length" : "stop");
    return receipt_.add_totals(object, reply.usage)
        .add("prompt_eval_duration", nanoseconds(reply.usage.prompt_seconds))
        .add("eval_count", reply.usage.generated_tokens)
        .add("eval_duration", nanoseconds(reply.usage.generation_seconds));
  }

  const Tokenizer& tokenizer_;
  Receipt receipt_;
  Endpoint endpoint_;
};

/// The call with a body that the shared readers understand. Ollama's `options` have llama.cpp's
/// names, and lie over those of the Modelfile.
Call with_common_fields(const LoadedCall& loaded) {
  const Field& body = loaded.call.body;
  Object fields{{"stream", body["stream"].boolean_or(true)}};
  if (const Field think = body["think"]; think.is_text()) {
    fields.add("reasoning_effort", think.word({"low", "medium", "high", "max"}));
  } else if (think) {
    fields.add("enable_thinking", think.boolean_or(true));
  }
  const Field options = body["options"];
  Call call = loaded.call;
  call.body = Field::parse_own(merge_template_arguments(
      {loaded.modelfile.parameters, options ? options.dump_object() : "", fields.text()}));
  return call;
}

void reply_to(const LoadedCall& loaded, Endpoint endpoint, Prompt prompt) {
  const Field& body = loaded.call.body;
  const Call call = with_common_fields(loaded);
  if (auto* conversation = std::get_if<Conversation>(&prompt)) {
    std::vector<ChatMessage>& messages = conversation->messages;
    if (!loaded.modelfile.system.empty() && messages.front().role != Role::system) {
      messages.insert(messages.begin(), {Role::system, loaded.modelfile.system});
    }
    complete_conversation(call, *conversation);
  }
  ReplyOptions options = read_options(call);
  if (const Field limit = call.body["num_predict"]; limit && limit.count(-2) > 0) {
    options.max_tokens = limit.count(1);
  }
  if (const Field format = body["format"]; format.is_object()) {
    options.grammar = Grammar::from_json_schema(format.dump());
  } else if (format && format.word({"json", ""}) == "json") {
    options.grammar = Grammar::from_json_schema(R"({"type":"object"})");
  }
  if (body["logprobs"].boolean_or(false)) {
    options.probabilities = read_alternative_count(body["top_logprobs"]);
  }
  const Request request{std::move(prompt), std::move(options)};
  answer(call, {&request, 1}, std::make_unique<LineWriter>(loaded, endpoint));
  for (const std::string& key : call.body.unread()) {
    note_unused("the option", key);
  }
}

ChatMessage read_ollama_message(const Call& call, const Field& field) {
  ChatMessage message{.role = read_role(field["role"]),
                      .reasoning = field["thinking"].text_or(""),
                      .tool_call_id = field["tool_call_id"].text_or(""),
                      .name = field["tool_name"].text_or("")};
  read_images(call, field["images"], message);
  message.content = field["content"].text_or("");
  for (const Field& item : field["tool_calls"].items()) {
    const Field function = item["function"];
    message.tool_calls.push_back(
        {item["id"].text_or(""), function["name"].text(), read_arguments(function["arguments"])});
  }
  return message;
}

void answer_chat(const LoadedCall& loaded) {
  const Field& body = loaded.call.body;
  Conversation conversation;
  for (const Field& message : body["messages"].items()) {
    conversation.messages.push_back(read_ollama_message(loaded.call, message));
  }
  for (const Field& tool : body["tools"].items()) {
    conversation.tools.push_back(read_tool(tool["function"], "parameters"));
  }
  reply_to(loaded, Endpoint::chat, std::move(conversation));
}

void answer_generation(const LoadedCall& loaded) {
  const Field& body = loaded.call.body;
  refuse_fields(body, {"context"}, "send the earlier turns to /api/chat");
  if (!body["template"].text_or("").empty()) {
    body["template"].reject("is not supported: send the finished prompt, with `raw`");
  }
  ChatMessage question;
  read_images(loaded.call, body["images"], question);
  question.content = body["prompt"].text_or("");
  const std::string& prompt = question.content;
  const bool has_images = !question.attachments.empty();
  const std::string suffix = body["suffix"].text_or("");
  const std::string system = body["system"].text_or("");
  const bool is_raw = body["raw"].boolean_or(false) ||
                      (loaded.call.model.chat_template.empty() && system.empty() && !has_images);
  if ((has_images || !system.empty()) && (is_raw || !suffix.empty())) {
    body[has_images ? "images" : "system"].reject("cannot be used with `raw` or `suffix`");
  }
  if (!suffix.empty()) {
    reply_to(loaded, Endpoint::generate,
             Infill{.prefix = prompt,
                    .suffix = suffix,
                    .suffix_first = loaded.call.model.routes.suffix_first});
  } else if (is_raw) {
    reply_to(loaded, Endpoint::generate, MarkedText(prompt, Origin::markup));
  } else {
    Conversation conversation{.messages = {{Role::system, system}, question}};
    if (system.empty()) {
      conversation.messages.erase(conversation.messages.begin());
    }
    reply_to(loaded, Endpoint::generate, std::move(conversation));
  }
}

/// A request with nothing to answer loads its model, or with a `keep_alive` of 0 unloads it.
template <Endpoint endpoint>
void load_or_unload(const RawCall& call, const Field& body) {
  if (read_keep_alive(body["keep_alive"]) == IdleTime::zero()) {
    const std::string name = read_model_name(body);
    call.models.unload(name);
    call.respond(describe_piece(Receipt(name), endpoint, {}, true).add("done_reason", "unload"));
    return;
  }
  with_model(call, body, [](const LoadedCall& loaded) {
    loaded.call.respond(
        describe_piece(loaded.receipt, endpoint, {}, true).add("done_reason", "load"));
  });
}

}  // namespace

void chat(const RawCall& call) {
  const Field body = call.json();
  if (body["messages"].items().empty()) {
    load_or_unload<Endpoint::chat>(call, body);
  } else {
    with_model(call, body, answer_chat);
  }
}

void generate(const RawCall& call) {
  const Field body = call.json();
  if (body["prompt"].text_or("").empty() && body["images"].items().empty()) {
    load_or_unload<Endpoint::generate>(call, body);
  } else {
    with_model(call, body, answer_generation);
  }
}

}  // namespace kamerton::server::ollama
