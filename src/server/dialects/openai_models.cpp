#include "engine/engine.h"
#include "server/dialects/routes.h"
#include "service/speech_service.h"

namespace kamerton::server::openai {
namespace {

Object describe(std::string_view name, const Object& meta) {
  static const std::int64_t created = unix_time();
  return {{"id", name},
          {"object", "model"},
          {"created", created},
          {"owned_by", "kamerton"},
          {"meta", meta}};
}

Object describe(const ServedModel& served) {
  const Model& model = served.engine.model();
  return describe(served.name, {{"n_ctx", served.engine.limits().context},
                                {"n_ctx_train", model.trained_context},
                                {"n_vocab", model.vocabulary},
                                {"n_params", model.parameters},
                                {"size", model.weight_bytes}});
}

Object describe(const ServedSpeech& served) {
  const speech::SpeechModelInfo& model = served.service.model();
  return describe(served.name, {{"multilingual", model.multilingual},
                                {"n_vocab", model.vocabulary},
                                {"n_params", model.parameters},
                                {"size", model.weight_bytes}});
}

}  // namespace

void models(const RawCall& call) {
  Array list;
  if (call.served.language != nullptr) {
    list.add(describe(*call.served.language));
  }
  if (call.served.speech != nullptr) {
    list.add(describe(*call.served.speech));
  }
  call.respond(Object{{"object", "list"}, {"data", list}});
}

void model(const RawCall& call) {
  const auto [language, speech] = call.served;
  const bool names_speech = speech != nullptr && call.request.path == "/v1/models/" + speech->name;
  call.respond(language == nullptr || names_speech ? describe(*speech) : describe(*language));
}

}  // namespace kamerton::server::openai
