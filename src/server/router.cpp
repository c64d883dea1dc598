#include "server/router.h"

#include <algorithm>
#include <array>
#include <variant>

#include "base/overloaded.h"
#include "formats/diagnosis.h"
#include "server/dialects/routes.h"
#include "server/web_files.h"

namespace kamerton::server {
namespace {

using http::Fault;
using http::Handling;
using http::Status;

struct Route {
  std::string_view method;
  std::string_view path;  ///< One that ends with a slash takes anything after it.
  std::variant<void (*)(const Call&), void (*)(const RawCall&)> run;
  Handling handling = Handling::usual;
  bool (*is_live)(const http::Request&) = nullptr;  ///< See http::Settings.
};

constexpr std::array routes{
    Route{"POST", "/v1/chat/completions", openai::chat_completions},
    Route{"POST", "/chat/completions", openai::chat_completions},
    Route{"POST", "/v1/chat/completions/input_tokens", openai::chat_input_tokens},
    Route{"POST", "/chat/completions/input_tokens", openai::chat_input_tokens},
    Route{"POST", "/v1/responses/input_tokens", openai::response_input_tokens},
    Route{"POST", "/responses/input_tokens", openai::response_input_tokens},
    Route{"POST", "/v1/completions", openai::completions},
    Route{"POST", "/v1/embeddings", openai::embeddings},
    Route{"POST", "/v1/responses", openai::responses},
    Route{"POST", "/responses", openai::responses},
    Route{"POST", "/v1/audio/speech", openai::read_aloud},
    Route{"POST", "/v1/audio/transcriptions", openai::transcriptions, Handling::upload,
          openai::is_live},
    Route{"POST", "/audio/transcriptions", openai::transcriptions, Handling::upload,
          openai::is_live},
    Route{"POST", "/v1/audio/translations", openai::translations, Handling::upload,
          openai::is_live},
    Route{"GET", "/v1/models", openai::models},
    Route{"GET", "/models", openai::models},
    Route{"GET", "/v1/models/", openai::model},
    Route{"GET", "/models/sse", llama::watch_models},
    Route{"POST", "/models/load", llama::load_model},
    Route{"POST", "/models/unload", llama::unload_model},
    Route{"POST", "/models", llama::change_models},
    Route{"DELETE", "/models", llama::change_models},
    Route{"POST", "/v1/messages", anthropic::messages},
    Route{"POST", "/v1/messages/count_tokens", anthropic::count_tokens},
    Route{"POST", "/completion", llama::completion},
    Route{"POST", "/completions", llama::completion},
    Route{"POST", "/infill", llama::infill},
    Route{"POST", "/embedding", llama::embeddings},
    Route{"POST", "/embeddings", llama::embeddings},
    Route{"POST", "/v1/rerank", llama::rerank},
    Route{"POST", "/rerank", llama::rerank},
    Route{"POST", "/v1/reranking", llama::rerank},
    Route{"POST", "/reranking", llama::rerank},
    Route{"GET", "/slots", llama::slots},
    Route{"POST", "/slots/", llama::slot_action},
    Route{"GET", "/health", llama::health, Handling::instant},
    Route{"GET", "/v1/health", llama::health, Handling::instant},
    Route{"GET", "/props", llama::props_without_loading},
    Route{"GET", "/metrics", llama::metrics},
    Route{"POST", "/tokenize", llama::tokenize},
    Route{"POST", "/detokenize", llama::detokenize},
    Route{"POST", "/apply-template", llama::apply_template},
    Route{"GET", "/lora-adapters", llama::list_adapters},
    Route{"POST", "/lora-adapters", llama::set_adapters},
    Route{"POST", "/inference", whisper::inference, Handling::upload},
    Route{"POST", "/api/chat", ollama::chat, Handling::json_lines},
    Route{"POST", "/api/generate", ollama::generate, Handling::json_lines},
    Route{"POST", "/api/embed", ollama::embed, Handling::json_lines},
    Route{"POST", "/api/embeddings", ollama::embeddings, Handling::json_lines},
    Route{"GET", "/api/version", ollama::version, Handling::json_lines},
    Route{"GET", "/api/tags", ollama::tags, Handling::json_lines},
    Route{"GET", "/api/ps", ollama::ps, Handling::json_lines},
    Route{"POST", "/api/show", ollama::show, Handling::json_lines},
    Route{"POST", "/api/pull", llama::change_models, Handling::json_lines},
    Route{"POST", "/api/push", llama::change_models, Handling::json_lines},
    Route{"POST", "/api/create", llama::change_models, Handling::json_lines},
    Route{"POST", "/api/copy", llama::change_models, Handling::json_lines},
    Route{"DELETE", "/api/delete", llama::change_models, Handling::json_lines},
};

/// The path's route for that method, or else its first. Null if it has none.
const Route* find_route(std::string_view path, std::string_view method = {}) {
  const Route* found = nullptr;
  for (const Route& route : routes) {
    const bool matches =
        route.path.ends_with('/') ? path.starts_with(route.path) : path == route.path;
    if (matches && (found == nullptr || (found->method != method && route.method == method))) {
      found = &route;
    }
  }
  return found;
}

http::Response wrong_method(const http::Request& request, std::string_view method) {
  http::Response response =
      Fault{Status::method_not_allowed, fmt::format("{} takes {}", quote(request.path), method)}
          .response();
  response.headers.emplace_back("Allow", method);
  return response;
}

void run(const Route& route, const RawCall& raw) {
  const auto with_json = [&](void (*answer)(const Call&)) {
    const Field body = raw.json();
    // A pinned model answers to anything, even to what is no name.
    const Field name = body["model"];
    raw.models.use(
        raw.wish(name.is_text() ? name.text() : "", Need::language), raw.exchange,
        [answer, body, key = raw.request.api_key](const Offer& /*offer*/, const Served& served,
                                                  std::shared_ptr<http::Exchange> exchange) {
          answer({*served.language, body, std::move(exchange), key});
          note_unread(body);
        });
  };
  try {
    std::visit(Overloaded{with_json, [&](void (*answer)(const RawCall&)) { answer(raw); }},
               route.run);
  } catch (const std::exception&) {
    raw.exchange->respond(fault_from(std::current_exception()).response());
  }
}

}  // namespace

void Router::handle(const http::Request& request,
                    const std::shared_ptr<http::Exchange>& exchange) const {
  const std::string_view method =
      request.method == "HEAD" ? std::string_view("GET") : request.method;
  const WebFile* file = options_.web_page ? find_web_file(request.path) : nullptr;
  const bool asks_health = options_.root_is_health && request.path == "/" && method == "GET";
  const Route* route = find_route(asks_health ? "/health" : canonical(request.path), method);
  const auto refuse = [&](Status status, std::string message) {
    exchange->respond(Fault{status, std::move(message)}.response());
  };
  if (file != nullptr) {
    exchange->respond(method == "GET" ? serve_web_file(*file) : wrong_method(request, "GET"));
  } else if (route == nullptr) {
    refuse(Status::not_found, fmt::format("there is no route {}", quote(request.path)));
  } else if (method != route->method) {
    exchange->respond(wrong_method(request, route->method));
  } else if (route->path == "/metrics" && !options_.metrics) {
    refuse(Status::not_found, "metrics are off; start the server with --metrics");
  } else if (route->path.starts_with("/slots") && !options_.slots) {
    refuse(Status::not_found, "/slots is off; start the server without --no-slots");
  } else if (ModelPool* models = models_) {
    run(*route, {*models, request, exchange});
  } else {
    refuse(Status::unavailable, "the model is loading; try again");
  }
}

Handling Router::handling_of(std::string_view path) const {
  const Route* route = find_route(canonical(path));
  return route != nullptr ? route->handling : Handling::usual;
}

bool Router::is_live(const http::Request& request) const {
  const Route* route = find_route(canonical(request.path));
  return route != nullptr && route->is_live != nullptr && route->is_live(request);
}

std::string_view Router::canonical(std::string_view path) const {
  return path == options_.inference_path ? "/inference" : path;
}

bool Router::is_public(std::string_view path) {
  const Route* route = find_route(path);
  return find_web_file(path) != nullptr || (route != nullptr && route->path.ends_with("/health"));
}

}  // namespace kamerton::server
