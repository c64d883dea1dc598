#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "api/model.h"
#include "base/utf8.h"
#include "formats/diagnosis.h"

namespace kamerton::api {
namespace {

std::string read_text(const char* text, const char* name) {
  std::string copy = require(text, name);
  if (const std::size_t valid = valid_utf8_length(copy); valid < copy.size()) {
    throw ArgumentError("`{}` is not UTF-8 at byte {}", name, valid);
  }
  return copy;
}

Role read_role(std::string_view role) {
  if (role != "system" && role != "user" && role != "assistant") {
    throw ArgumentError("the role {} must be system, user or assistant", quote(role));
  }
  return role == "system" ? Role::system : role == "user" ? Role::user : Role::assistant;
}

Conversation read_conversation(const kamerton_message* messages, std::size_t count) {
  if (count == 0) {
    throw ArgumentError("the conversation has no messages");
  }
  Conversation conversation;
  for (const kamerton_message& message : std::span(require(messages, "messages"), count)) {
    conversation.messages.push_back({.role = read_role(require(message.role, "role")),
                                     .content = read_text(message.content, "content")});
  }
  return conversation;
}

MediaKind read_kind(kamerton_media_kind kind) {
  return kind == KAMERTON_MEDIA_IMAGE ? MediaKind::image : MediaKind::audio;
}

void add_attachment(const kamerton_attachment& given, std::string name,
                    Conversation& conversation) {
  if (static_cast<unsigned>(given.kind) > KAMERTON_MEDIA_AUDIO ||
      given.message >= conversation.messages.size()) {
    throw ArgumentError("{} must have a known `kind`, and a `message` below {}", name,
                        conversation.messages.size());
  }
  ChatMessage& message = conversation.messages[given.message];
  if (valid_utf8_length(std::string_view(message.content).substr(0, given.offset)) !=
      given.offset) {
    throw ArgumentError("the `offset` of {} must lie between its message's characters", name);
  }
  const auto* bytes = static_cast<const char*>(require(given.data, "an attachment's data"));
  message.attachments.insert(
      std::ranges::upper_bound(message.attachments, given.offset, {}, &Attachment::offset),
      {read_kind(given.kind), std::make_shared<const std::string>(bytes, given.size),
       std::move(name), given.offset});
}

ReplyOptions read_options(const kamerton_chat_options& options, const SamplingOptions& defaults) {
  if (options.max_tokens < 0 || !std::isfinite(options.temperature) || options.temperature < 0) {
    throw ArgumentError("`max_tokens` and `temperature` must be 0 or more");
  }
  ReplyOptions reply{.sampling = defaults};
  if (options.max_tokens > 0) {
    constexpr int more_than_any_context = 1 << 28;
    reply.max_tokens = std::min(options.max_tokens, more_than_any_context);
  }
  if (options.greedy || options.temperature > 0) {
    reply.sampling.temperature = options.greedy ? 0 : options.temperature;
  }
  if (options.greedy) {
    // The model's own samplers might drop the best token.
    reply.sampling.order = {SamplerKind::penalties, SamplerKind::temperature};
  }
  if (options.seed != 0) {
    reply.sampling.seed = options.seed;
  }
  if (options.stop != nullptr && *options.stop != '\0') {
    reply.stops = {read_text(options.stop, "stop")};
  }
  if (options.json_schema != nullptr) {
    reply.grammar = Grammar::from_json_schema(options.json_schema);
  }
  return reply;
}

/// Runs a request to its end, whatever `listener` throws, and passes on no event after a
/// cancellation.
Finished complete(kamerton_model& model, const Request& request, const Listener& listener) {
  Service& service = model.text->service();
  Finished finished;
  std::exception_ptr error;
  const RequestId id = service.submit(request, [&](const Event& event) {
    try {
      if (const auto* end = std::get_if<Finished>(&event)) {
        finished = {.reason = end->reason, .usage = end->usage};
        error = error ? error : end->error;
      } else if (!model.cancelled()) {
        listener(event);
      }
    } catch (...) {
      error = std::current_exception();
      kamerton_cancel(&model);
    }
  });
  while (!service.idle()) {
    service.step();
    if (model.cancelled()) {
      service.cancel(id);
    }
  }
  if (error) {
    std::rethrow_exception(error);
  }
  return finished;
}

}  // namespace
}  // namespace kamerton::api

using namespace kamerton;

kamerton_status kamerton_tokenize(const kamerton_model* model, const char* text, int32_t* tokens,
                                  size_t capacity, size_t* count) {
  return api::guard([&] {
    if (!api::require(model, "model")->text) {
      throw ArgumentError("the call needs a text or embedding model, but this is a speech model");
    }
    const std::vector<Token> all = model->text->tokenizer().encode(
        MarkedText(api::read_text(text, "text"), Origin::user), Framing::none);
    *api::require(count, "count") = all.size();
    if (capacity > 0) {
      std::copy_n(all.begin(), std::min(capacity, all.size()), api::require(tokens, "tokens"));
    }
  });
}

kamerton_status kamerton_chat(kamerton_model* model, const kamerton_message* messages, size_t count,
                              const kamerton_chat_options* options, kamerton_text_callback callback,
                              void* context, kamerton_usage* usage) {
  return kamerton_chat_with_attachments(model, messages, count, nullptr, 0, options, callback,
                                        context, usage);
}

bool kamerton_takes(const kamerton_model* model, kamerton_media_kind kind) {
  return model != nullptr && model->text && static_cast<unsigned>(kind) <= KAMERTON_MEDIA_AUDIO &&
         model->text->service().takes(api::read_kind(kind));
}

kamerton_status kamerton_chat_with_attachments(kamerton_model* model,
                                               const kamerton_message* messages, size_t count,
                                               const kamerton_attachment* attachments,
                                               size_t attachment_count,
                                               const kamerton_chat_options* options,
                                               kamerton_text_callback callback, void* context,
                                               kamerton_usage* usage) {
  return api::run(model, KAMERTON_MODEL_TEXT, [&] {
    api::require(callback, "callback");
    Conversation conversation = api::read_conversation(messages, count);
    for (std::size_t index = 0; index < attachment_count; ++index) {
      api::add_attachment(api::require(attachments, "attachments")[index],
                          fmt::format("`attachments[{}]`", index), conversation);
    }
    const Request request{std::move(conversation),
                          api::read_options(options != nullptr ? *options : kamerton_chat_options{},
                                            model->sampling)};
    const Finished end = api::complete(*model, request, [&](const Event& event) {
      if (const auto* delta = std::get_if<TextDelta>(&event)) {
        const std::string text(delta->text);
        if (!callback(text.c_str(), text.size(), delta->reasoning, context)) {
          kamerton_cancel(model);
        }
      }
    });
    if (usage != nullptr) {
      *usage = {end.usage.prompt_tokens, end.usage.cached_tokens, end.usage.generated_tokens,
                end.reason == FinishReason::max_tokens || end.reason == FinishReason::context_full};
    }
  });
}

size_t kamerton_embedding_size(const kamerton_model* model) {
  return model != nullptr && model->text ? model->text->service().embedding_width() : 0;
}

kamerton_status kamerton_embed(kamerton_model* model, const char* text, float* values,
                               size_t size) {
  return api::run(model, KAMERTON_MODEL_EMBEDDING, [&] {
    api::require(values, "values");
    if (size == 0 || size > kamerton_embedding_size(model)) {
      throw ArgumentError("`size` is {}, but must be from 1 to {}", size,
                          kamerton_embedding_size(model));
    }
    const EmbeddingInputs inputs{
        .inputs = {MarkedText(api::read_text(text, "text"), Origin::markup)},
        .dimensions = static_cast<int>(size)};
    api::complete(*model, {inputs}, [&](const Event& event) {
      if (const auto* embedded = std::get_if<Embedded>(&event)) {
        std::ranges::copy(embedded->values, values);
      }
    });
  });
}

kamerton_status kamerton_rerank(kamerton_model* model, const char* query,
                                const char* const* documents, size_t count, float* scores) {
  return api::run(model, KAMERTON_MODEL_RERANKER, [&] {
    api::require(scores, "scores");
    RankingInputs inputs{.query = std::string(api::read_text(query, "query"))};
    for (const char* document : std::span(api::require(documents, "documents"), count)) {
      inputs.documents.emplace_back(api::read_text(document, "a document"));
    }
    api::complete(*model, {std::move(inputs)}, [&](const Event& event) {
      if (const auto* scored = std::get_if<Embedded>(&event)) {
        scores[scored->index] = scored->values.front();
      }
    });
  });
}
