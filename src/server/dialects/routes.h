#pragma once

#include "server/call.h"

/// What each path does. A route reads its dialect into the service's requests, and words the
/// replies.
namespace kamerton::server {

namespace openai {
void chat_completions(const Call& call);
void completions(const Call& call);
void embeddings(const Call& call);
void responses(const Call& call);
void read_aloud(const Call& call);
void chat_input_tokens(const Call& call);
void response_input_tokens(const Call& call);

void models(const RawCall& call);
void model(const RawCall& call);
void transcriptions(const RawCall& call);
void translations(const RawCall& call);
/// Whether the start of an upload to those two asks for a stream, and has begun to send WAV.
bool is_live(const http::Request& request);

/// The conversation in a body like that of `chat_completions`.
Conversation read_chat(const Call& call);
/// Answers with the number of tokens in a conversation's prompt.
void count_input_tokens(const Call& call, const Conversation& conversation);
}  // namespace openai

namespace anthropic {
void messages(const Call& call);
void count_tokens(const Call& call);

Conversation read_conversation(const Call& call);
}  // namespace anthropic

namespace llama {
void completion(const Call& call);
void infill(const Call& call);
void embeddings(const Call& call);
void rerank(const Call& call);

void health(const RawCall& call);
void props(const Call& call);
void slots(const Call& call);
void slot_action(const Call& call);
void metrics(const RawCall& call);
void tokenize(const Call& call);
void detokenize(const Call& call);
void apply_template(const Call& call);
void list_adapters(const Call& call);
void set_adapters(const RawCall& call);

void props_without_loading(const RawCall& call);
void load_model(const RawCall& call);
void unload_model(const RawCall& call);
void watch_models(const RawCall& call);
/// Refuses, for any dialect, to download or delete a model.
void change_models(const RawCall& call);

std::string_view name_of(ModelState state);
/// Reply options under llama.cpp's names.
Object describe_options(const ReplyOptions& options);
/// The same, without those that hold a request's text.
Object describe_numbers(const ReplyOptions& options);
}  // namespace llama

namespace ollama {
void chat(const RawCall& call);
void generate(const RawCall& call);
void embed(const RawCall& call);
void embeddings(const RawCall& call);

void version(const RawCall& call);
void tags(const RawCall& call);
void ps(const RawCall& call);
void show(const RawCall& call);
}  // namespace ollama

namespace whisper {
void inference(const RawCall& call);
}  // namespace whisper

}  // namespace kamerton::server
