#include "base/build_id.h"
#include "base/utf8.h"
#include "server/dialects/routes.h"
#include "server/reading.h"
#include "server/reply.h"
#include "service/service.h"
#include "text/tokenizer/tokenizer.h"

namespace kamerton::server::llama {

void health(const RawCall& call) {
  call.respond(Object{{"status", "ok"}});
}

void props(const Call& call) {
  const ServedModel& model = call.model;
  const auto spell = [&](std::optional<Token> token) {
    return token ? model.tokenizer.piece(*token) : "";
  };
  const StageLimits& limits = model.engine.limits();
  call.respond(
      Object{{"default_generation_settings",
              Object{{"n_ctx", limits.context}, {"params", describe_options(model.defaults)}}},
             {"total_slots", limits.segments},
             {"is_sleeping", false},
             {"model_alias", model.name},
             {"model_path", model.path},
             {"modalities", Object{{"vision", model.service.takes(MediaKind::image)},
                                   {"audio", model.service.takes(MediaKind::audio)}}},
             {"media_marker", MediaText::marker},
             {"chat_template", model.chat_template},
             {"bos_token", spell(model.tokenizer.bos())},
             {"eos_token", spell(model.tokenizer.eos())},
             {"build_info", fmt::format("kamerton {}", version())}});
}

void tokenize(const Call& call) {
  const Field& body = call.body;
  const Tokenizer& tokenizer = call.model.tokenizer;
  const MarkedText text(body["content"].text(),
                        body["parse_special"].boolean_or(true) ? Origin::markup : Origin::user);
  const Framing framing = body["add_special"].boolean_or(false) ? Framing::document : Framing::none;
  const bool with_pieces = body["with_pieces"].boolean_or(false);
  Array tokens;
  for (const Token token : tokenizer.encode(text, framing)) {
    if (with_pieces) {
      const std::string_view piece = tokenizer.piece(token);
      const bool is_text = valid_utf8_length(piece) == piece.size();
      tokens.add(Object{{"id", token}, {"piece", is_text ? Json(piece) : byte_list(piece)}});
    } else {
      tokens.add(token);
    }
  }
  call.respond(Object{{"tokens", tokens}});
}

void detokenize(const Call& call) {
  const std::vector<Token> tokens = read_tokens(call, call.body["tokens"]);
  call.respond(Object{{"content", call.model.tokenizer.decode(tokens, ControlTokens::show)}});
}

void apply_template(const Call& call) {
  call.respond(Object{{"prompt", call.model.service.render(openai::read_chat(call)).text()}});
}

}  // namespace kamerton::server::llama
