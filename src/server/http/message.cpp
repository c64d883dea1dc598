#include "server/http/message.h"

#include <algorithm>

namespace kamerton::server::http {
namespace {

std::string_view error_type(Status status) {
  switch (status) {
    case Status::unauthorized:
      return "authentication_error";
    case Status::forbidden:
      return "permission_error";
    case Status::not_found:
      return "not_found_error";
    case Status::content_too_large:
      return "request_too_large";
    case Status::too_many_requests:
      return "rate_limit_error";
    case Status::internal_error:
      return "api_error";
    case Status::unavailable:
      return "overloaded_error";
    default:
      return "invalid_request_error";
  }
}

}  // namespace

std::optional<std::string_view> Request::header(std::string_view name) const {
  const auto found = std::ranges::find(headers, name, &Headers::value_type::first);
  return found == headers.end() ? std::nullopt : std::optional<std::string_view>(found->second);
}

Object Fault::json() const {
  Object error{{"message", message},
               {"type", error_type(status)},
               {"code", code.empty() ? Json() : Json(code)}};
  for (const auto& [key, value] : details) {
    error.add(key, value);
  }
  return {{"type", "error"}, {"error", error}};
}

Response Fault::response() const {
  Response response{.status = status, .body = json().text()};
  if (status == Status::unavailable || status == Status::too_many_requests) {
    response.headers.emplace_back("Retry-After", "1");
  } else if (status == Status::unauthorized) {
    response.headers.emplace_back("WWW-Authenticate", "Bearer");
  }
  return response;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') {
      letter += 'a' - 'A';
    }
  }
  return lower;
}

std::string event(const Json& data, std::string_view name) {
  std::string text;
  if (!name.empty()) {
    text.append("event: ").append(name).append("\n");
  }
  text.append("data: ").append(data.text()).append("\n\n");
  return text;
}

}  // namespace kamerton::server::http
