#include <set>

#include "server/base64.h"
#include "server/chat_content.h"
#include "server/chat_reading.h"
#include "server/chat_tools.h"
#include "server/dialects/openai_choices.h"
#include "server/dialects/routes.h"
#include "server/reading.h"
#include "server/speech_fields.h"
#include "service/service.h"
#include "service/voice/requests.h"
#include "voice/frame.h"
#include "voice/wave.h"

namespace kamerton::server::openai {
namespace {

/// Whether a reply speaks, and in which form.
enum class SoundFormat { none, pcm, wav };

ToolCall read_call(const Field& call) {
  const std::string id = call["id"].text_or("");
  if (const Field custom = call["custom"]) {
    return {id, custom["name"].text(), read_custom_arguments(custom["input"])};
  }
  const Field function = call["function"];
  return {id, function["name"].text(), read_arguments(function["arguments"])};
}

ChatMessage read_message(const Call& call, const Field& field) {
  refuse_fields(field, {"function_call"}, "send `tool_calls`");
  const Role role = read_role(field["role"]);
  Field content = field.first_of({"content", "refusal"});
  if (const Field audio = field["audio"]; audio && !content) {
    content = audio["transcript"];
    if (!content) {
      audio.reject("names sound that the server has not kept; send its transcript as `content`");
    }
  }
  ChatMessage message{.role = role,
                      .reasoning = field.first_of({"reasoning_content", "reasoning"}).text_or(""),
                      .tool_call_id = field["tool_call_id"].text_or(""),
                      .name = field["name"].text_or("")};
  if (role == Role::tool) {
    read_tool_result(call, content, message);
  } else {
    read_content(call, content, message);
  }
  for (const Field& item : field["tool_calls"].items()) {
    message.tool_calls.push_back(read_call(item));
  }
  return message;
}

SoundFormat read_sound_format(const Call& call) {
  const Field& body = call.body;
  bool speaks = false;
  for (const Field& modality : body["modalities"].items()) {
    speaks = modality.word({"text", "audio"}) == "audio" || speaks;
    if (speaks && !call.model.service.speaks()) {
      modality.reject("is not supported: the model writes only text");
    }
  }
  if (!speaks) {
    refuse_fields(body, {"audio"}, "`modalities` does not have \"audio\"");
    return SoundFormat::none;
  }
  if (body["audio"]["voice"]) {
    note_unused("the field", "audio.voice");
  }
  const Field format = body["audio"]["format"];
  const bool streams = body["stream"].boolean_or(false);
  const bool is_wav = format ? format.word({"wav", "pcm16"}) == "wav" : !streams;
  if (is_wav && streams) {
    format.reject("must be pcm16 in a stream");
  }
  return is_wav ? SoundFormat::wav : SoundFormat::pcm;
}

void refuse_other_abilities(const Field& body) {
  refuse_fields(body, {"web_search_options"}, "the server reaches no other host; send a tool");
  refuse_fields(body, {"moderation"}, "the server has no model for it");
}

class ChatWriter final : public ChoiceWriter {
 public:
  ChatWriter(const Call& call, bool scores, SoundFormat sound)
      : ChoiceWriter(call, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}, scores),
        sound_(sound) {
    for (const Field& tool : call.body["tools"].items()) {
      if (tool["custom"]) {
        custom_tools_.insert(tool["custom"]["name"].text());
      }
    }
  }

  std::string begin(const Reply& reply) override {
    return delta(reply, {{"role", "assistant"}, {"content", Json()}}, false);
  }

  std::string open(const Reply& reply) override {
    const Part& part = reply.parts.back();
    const bool streams = part.kind == Part::Kind::tool_call && !is_custom(part);
    return streams ? call_delta(reply, describe_call(part), false) : "";
  }

  std::string extend(const Reply& reply, std::string_view text) override {
    const Part::Kind kind = reply.parts.back().kind;
    if (is_custom(reply.parts.back())) {
      return {};
    }
    if (kind == Part::Kind::tool_call) {
      return call_delta(reply, {{"function", Object{{"arguments", text}}}}, true);
    }
    return delta(reply, {{kind == Part::Kind::content ? "content" : "reasoning_content", text}},
                 true);
  }

  /// A custom tool's input is known once its arguments are whole.
  std::string close(const Reply& reply) override {
    const Part& part = reply.parts.back();
    return is_custom(part) ? call_delta(reply, describe_call(part), false) : "";
  }

  std::string speak(const Reply& reply, std::string_view pcm) override {
    return delta(reply, {{"audio", describe_sound(pcm)}}, false);
  }

 private:
  [[nodiscard]] Object describe_sound(std::string_view bytes) const {
    return {{"id", sound_id_},
            {"data", to_base64(bytes)},
            {"format", sound_ == SoundFormat::wav ? "wav" : "pcm"},
            {"sample_rate", voice::sample_rate}};
  }

  [[nodiscard]] bool is_custom(const Part& part) const {
    return part.kind == Part::Kind::tool_call && custom_tools_.contains(part.tool);
  }

  [[nodiscard]] Object describe_call(const Part& part) const {
    const std::string_view type = is_custom(part) ? "custom" : "function";
    const Object details = is_custom(part)
                               ? Object{{"name", part.tool}, {"input", custom_input(part.text)}}
                               : Object{{"name", part.tool}, {"arguments", part.text}};
    return {{"id", part.call_id}, {"type", type}, {type, details}};
  }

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
    if (sound_ != SoundFormat::none) {
      const std::string header =
          sound_ == SoundFormat::wav ? voice::wav_header(reply.sound.size()) : "";
      // The server keeps none of it.
      message.add("audio", describe_sound(header + reply.sound)
                               .add("expires_at", unix_time())
                               .add("transcript", content));
    }
    return {{"message", message}};
  }

  Object last_choice() override { return {{"delta", Object()}}; }

  Json scores(const Reply& reply, std::size_t first) override {
    return Object{{"content", scored_tokens(std::span(reply.tokens).subspan(first), tokenizer())}};
  }

  SoundFormat sound_;
  std::string sound_id_ = new_id("audio_");
  std::set<std::string> custom_tools_;
};

}  // namespace

Conversation read_chat(const Call& call) {
  const Field& body = call.body;
  Conversation conversation;
  for (const Field& message : body["messages"].items()) {
    conversation.messages.push_back(read_message(call, message));
  }
  for (const Field& tool : body["tools"].items()) {
    if (const std::string type = tool["type"].text_or("function"); type == "function") {
      conversation.tools.push_back(read_tool(tool["function"], "parameters"));
    } else if (type == "custom") {
      conversation.tools.push_back(read_custom_tool(tool["custom"]));
    } else {
      note_unused("a tool of type", type);
    }
  }
  refuse_fields(body, {"functions"}, "send `tools`");
  if (body["function_call"].is_object()) {
    refuse_fields(body, {"function_call"}, "send `tool_choice`");
  }
  complete_conversation(call, conversation);
  return conversation;
}

void count_input_tokens(const Call& call, const Conversation& conversation) {
  call.respond(Object{{"object", "response.input_tokens"},
                      {"input_tokens", call.model.service.encode(conversation).size()}});
}

void chat_input_tokens(const Call& call) {
  count_input_tokens(call, read_chat(call));
}

void chat_completions(const Call& call) {
  const Field& body = call.body;
  refuse_other_abilities(body);
  ReplyOptions options = read_chat_options(call, body["response_format"]);
  options.tool_choice = read_tool_choice(body);
  bool is_legacy = call.model.routes.legacy_reasoning;
  if (const Field format = body["reasoning_format"]) {
    const std::string word(format.word({"none", "auto", "deepseek", "deepseek-legacy"}));
    options.split_reasoning = word != "none";
    is_legacy = word == "deepseek-legacy";
  }
  if (is_legacy && body["stream"].boolean_or(false)) {
    options.split_reasoning = false;
  }
  const bool scores = body["logprobs"].boolean_or(false);
  if (scores) {
    options.probabilities = read_alternative_count(body["top_logprobs"]);
  }
  const SoundFormat sound = read_sound_format(call);
  Conversation conversation = read_chat(call);
  if (sound != SoundFormat::none) {
    options.speech = read_speech_options(body);
    options.speech->mode = ask_for_speech(conversation);
  }
  answer(call, make_requests(call, {std::move(conversation)}, options),
         std::make_unique<ChatWriter>(call, scores, sound));
}

}  // namespace kamerton::server::openai
