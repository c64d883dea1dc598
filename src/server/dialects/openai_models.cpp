#include "engine/engine.h"
#include "server/dialects/routes.h"
#include "service/service.h"
#include "service/speech_service.h"

namespace kamerton::server::openai {
namespace {

Object describe_meta(const ModelStatus& status) {
  if (!status.served) {
    Object meta{{"size", status.offer->model.bytes}};
    const std::int64_t context = status.offer->summary.trained_context;
    return context > 0 ? meta.add("n_ctx_train", context) : meta;
  }
  if (const ServedModel* served = status.served->language) {
    const Model& model = served->engine.model();
    return {{"n_ctx", served->engine.limits().context},
            {"n_ctx_train", model.trained_context},
            {"n_vocab", model.vocabulary},
            {"n_params", model.parameters},
            {"size", model.weight_bytes}};
  }
  const speech::SpeechModelInfo& model = status.served->speech->service.model();
  return {{"multilingual", model.multilingual},
          {"n_vocab", model.vocabulary},
          {"n_params", model.parameters},
          {"size", model.weight_bytes}};
}

Array list_inputs(const ModelStatus& status) {
  Array inputs;
  inputs.add(status.offer->is_speech() ? "audio" : "text");
  if (takes(status, MediaKind::image)) {
    inputs.add("image");
  }
  return takes(status, MediaKind::audio) ? inputs.add("audio") : inputs;
}

Array list_outputs(const ModelStatus& status) {
  const ServedModel* served = status.served ? status.served->language : nullptr;
  const bool speaks = served != nullptr ? served->service.speaks() : status.offer->has_voice;
  Array outputs;
  outputs.add("text");
  return speaks ? outputs.add("audio") : outputs;
}

/// OpenAI's fields, and then those of llama.cpp's router.
Object describe_model(const ModelStatus& status) {
  const Offer& offer = *status.offer;
  Object state{{"value", llama::name_of(status.state)}};
  if (!status.error.empty()) {
    state.add("failed", true).add("error", status.error);
  }
  return {{"id", offer.model.name},
          {"object", "model"},
          {"created", offer.model.modified},
          {"owned_by", "kamerton"},
          {"meta", describe_meta(status)},
          {"aliases", Array::of(offer.model.aliases)},
          {"tags", Array::of(offer.tags)},
          {"kind", name_of(offer.summary.kind)},
          {"source", name_of(offer.model.source)},
          {"status", state},
          {"architecture", Object{{"input_modalities", list_inputs(status)},
                                  {"output_modalities", list_outputs(status)}}}};
}

}  // namespace

void models(const RawCall& call) {
  call.models.refresh(call.request.parameter("reload").has_value());
  Array list;
  for (const ModelStatus& status : call.models.list()) {
    list.add(describe_model(status));
  }
  call.respond(Object{{"object", "list"}, {"data", list}});
}

void model(const RawCall& call) {
  constexpr std::string_view route = "/v1/models/";
  const std::string name = http::percent_decoded(call.request.path.substr(route.size()));
  call.respond(describe_model(call.models.status(name)));
}

}  // namespace kamerton::server::openai
