#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>

#include "server/fields.h"
#include "server/http/message.h"
#include "service/request.h"
#include "speech/transcript.h"

namespace kamerton {
class Engine;
class Service;
class SpeechService;
class Tokenizer;
}  // namespace kamerton

namespace kamerton::server {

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
};

struct ServedSpeech {
  SpeechService& service;
  std::string name;
  speech::TranscribeOptions defaults;
  speech::TranscribeOptions inference_defaults;  ///< For whisper-server's route.
};

/// A server's models, of which it has one or both.
struct Served {
  const ServedModel* language = nullptr;
  const ServedSpeech* speech = nullptr;

  /// These throw ArgumentError if the server has no such model.
  [[nodiscard]] const ServedModel& require_language() const;
  [[nodiscard]] const ServedSpeech& require_speech() const;
};

/// One request to a route that takes no JSON, or needs no language model.
struct RawCall {
  const Served& served;
  const http::Request& request;
  std::shared_ptr<http::Exchange> exchange;

  void respond(const Json& json) const { exchange->respond({.body = json.text()}); }
};

/// One request to a route of the language model. The route answers it, or throws.
struct Call {
  const ServedModel& model;
  Field body;
  std::shared_ptr<http::Exchange> exchange;
  std::string_view api_key;  ///< As in http::Request.

  void respond(const Json& json) const { exchange->respond({.body = json.text()}); }
};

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
