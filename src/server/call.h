#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>

#include "server/fields.h"
#include "server/http/message.h"
#include "server/model_pool.h"
#include "service/request.h"
#include "speech/transcript.h"

namespace kamerton {
class Engine;
class Service;
class SpeechService;
class Tokenizer;
}  // namespace kamerton

namespace kamerton::server {

/// What the routes assume where a request does not say, beyond a reply's own options.
struct RouteDefaults {
  bool prefills = true;  ///< A last message from the assistant is continued.
  bool legacy_reasoning =
      false;                  ///< A streamed chat completion keeps its reasoning in the content.
  bool suffix_first = false;  ///< See Infill.
  int embedding_norm = 2;     ///< As `embd_normalize`.
};

/// A loaded language model, as clients see it.
struct ServedModel {
  Service& service;
  const Tokenizer& tokenizer;
  const Engine& engine;  ///< Only for what never changes: the model and the limits.
  std::string name;
  std::string path;
  std::string chat_template;       ///< Its source, if there is one.
  ReplyOptions defaults;           ///< For what a request leaves out.
  std::string template_arguments;  ///< Likewise: empty, or a JSON object.
  RouteDefaults routes;
};

struct ServedSpeech {
  SpeechService& service;
  std::string name;
  speech::TranscribeOptions defaults;
  speech::TranscribeOptions inference_defaults;  ///< For whisper-server's route.
  int skipped_cues = 0;                          ///< Likewise: SubRip's numbers start after this.
};

/// One request to a route that takes no JSON, or finds its model for itself.
struct RawCall {
  ModelPool& models;
  const http::Request& request;
  std::shared_ptr<http::Exchange> exchange;

  /// The body, or for a GET the query's fields as text. Throws ArgumentError.
  [[nodiscard]] Field json() const;
  /// For the model with that name, or else the one that the query names.
  [[nodiscard]] Wish wish(std::string name, Need need) const;
  void respond(const Json& json) const { exchange->respond({.body = json.text()}); }
};

/// One request to a route of a language model. The route answers it, or throws. The model stays
/// loaded for as long as anything holds the exchange.
struct Call {
  const ServedModel& model;
  Field body;
  std::shared_ptr<http::Exchange> exchange;
  std::string_view api_key;  ///< As in http::Request.

  void respond(const Json& json) const { exchange->respond({.body = json.text()}); }
};

using http::Refusal;

/// Whether a language model takes such attachments or, if it is not loaded, has a projector for
/// them.
bool takes(const ModelStatus& status, MediaKind kind);

/// What to tell a client. Clients retry a 5xx, so their own mistakes are always a 4xx.
http::Fault fault_from(const std::exception_ptr& error);

/// Logs that a part of requests has no effect, the first time that it is seen.
void note_unused(std::string_view kind, std::string_view name);
/// Does so for each of a body's fields that nothing has asked for.
void note_unread(const Field& body);

/// `prefix` and 24 random letters.
std::string new_id(std::string_view prefix);
std::int64_t unix_time();

}  // namespace kamerton::server
