#include "engine/engine.h"
#include "server/dialects/routes.h"

namespace kamerton::server::openai {
namespace {

Object describe(const ServedModel& served) {
  static const std::int64_t created = unix_time();
  const Model& model = served.engine.model();
  return {{"id", served.name},
          {"object", "model"},
          {"created", created},
          {"owned_by", "kamerton"},
          {"meta", Object{{"n_ctx", served.engine.limits().context},
                          {"n_ctx_train", model.trained_context},
                          {"n_vocab", model.vocabulary},
                          {"n_params", model.parameters},
                          {"size", model.weight_bytes}}}};
}

}  // namespace

void models(const Call& call) {
  call.respond(Object{{"object", "list"}, {"data", Array().add(describe(call.model))}});
}

void model(const Call& call) {
  call.respond(describe(call.model));
}

}  // namespace kamerton::server::openai
