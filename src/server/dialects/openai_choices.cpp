#include "server/dialects/openai_choices.h"

namespace kamerton::server::openai {
namespace {

const char* finish_reason(const Reply& reply) {
  if (reply.reason == FinishReason::tool_calls) {
    return "tool_calls";
  }
  return reply.cut_off() ? "length" : "stop";
}

Object& add_usage(Object& object, Replies replies) {
  const Usage usage = total_usage(replies);
  const Object counts{
      {"prompt_tokens", usage.prompt_tokens},
      {"completion_tokens", usage.generated_tokens},
      {"total_tokens", usage.prompt_tokens + usage.generated_tokens},
      {"prompt_tokens_details", Object{{"cached_tokens", usage.cached_tokens}}},
      {"completion_tokens_details", Object{{"reasoning_tokens", usage.reasoning_tokens}}}};
  return object.add("usage", counts).add("timings", timings(usage));
}

}  // namespace

ChoiceWriter::ChoiceWriter(const Call& call, const Names& names, bool scores)
    : model_(call.model),
      names_(names),
      id_(new_id(names.id_prefix)),
      scores_(scores),
      include_usage_(call.body["stream_options"]["include_usage"].boolean_or(false)) {}

Json ChoiceWriter::whole(Replies replies) {
  Array choices;
  for (const Reply& reply : replies) {
    Object choice = whole_choice(reply);
    choices.add(complete(choice, reply, 0, true));
  }
  Object object = envelope(names_.whole, choices);
  add_usage(object, replies);
  return object;
}

std::string ChoiceWriter::finish(const Reply& reply) {
  Object choice = last_choice();
  complete(choice, reply, reply.streamed_tokens, true);
  return http::event(
      envelope(names_.chunk, Array().add(choice)).add("timings", timings(reply.usage)));
}

std::string ChoiceWriter::end(Replies replies) {
  Object last = envelope(names_.chunk, {});
  return (include_usage_ ? http::event(add_usage(last, replies)) : "") + "data: [DONE]\n\n";
}

std::string ChoiceWriter::chunk(const Reply& reply, Object choice, bool has_text) {
  complete(choice, reply, has_text ? reply.streamed_tokens : reply.tokens.size(), false);
  return http::event(envelope(names_.chunk, Array().add(choice)));
}

Object ChoiceWriter::envelope(std::string_view object, const Array& choices) const {
  Object result{{"id", id_}, {"object", object}, {"created", created_}, {"model", model_.name}};
  result.add("choices", choices);
  return result;
}

Object& ChoiceWriter::complete(Object& choice, const Reply& reply, std::size_t first_token,
                               bool finished) {
  return choice.add("index", reply.index)
      .add("logprobs", scores_ ? scores(reply, first_token) : Json())
      .add("finish_reason", finished ? Json(finish_reason(reply)) : Json());
}

}  // namespace kamerton::server::openai
