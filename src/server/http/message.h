#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "server/json.h"

namespace kamerton {
class Storage;
}  // namespace kamerton

/// HTTP as the routes see it, with no trace of sockets.
namespace kamerton::server::http {

using Headers = std::vector<std::pair<std::string, std::string>>;

enum class Status : std::uint16_t {
  ok = 200,
  no_content = 204,
  temporary_redirect = 307,
  bad_request = 400,
  unauthorized = 401,
  forbidden = 403,
  not_found = 404,
  method_not_allowed = 405,
  request_timeout = 408,
  content_too_large = 413,
  too_many_requests = 429,
  headers_too_large = 431,
  internal_error = 500,
  unavailable = 503,
};

/// How the server treats the requests to a path.
enum class Handling : std::uint8_t {
  usual,    ///< The body is read into memory, and a worker runs the handler.
  instant,  ///< The handler runs on the network thread, so that it never waits for a worker.
  upload,   ///< The body has a limit of its own, and goes to a temporary file.
  /// As `usual`, in Ollama's forms: a stream is lines of JSON, and an error is a plain text in one.
  json_lines,
};

class Inflow;

struct Request {
  std::string method;
  std::string path;  ///< Without the query.
  Headers query;     ///< Its parameters, decoded.
  Headers headers;   ///< Names are in lower case.
  std::string body;
  std::shared_ptr<const Storage> upload;  ///< In place of `body`, with Handling::upload.
  /// Null unless the upload is live (see Settings::is_live). `upload` is then only its start.
  std::shared_ptr<Inflow> inflow;
  std::string api_key;  ///< The server's key that it came with. Empty if the server has none.

  [[nodiscard]] std::optional<std::string_view> header(std::string_view name) const;
  [[nodiscard]] std::optional<std::string> parameter(std::string_view name) const;
  /// Sets `path` and `query`.
  void set_target(std::string_view target);
};

struct Response {
  Status status = Status::ok;
  std::string content_type = "application/json; charset=utf-8";
  Headers headers;
  std::string body;
  std::string complaint;  ///< For the log: a Fault's message.
};

/// Why a request gets no answer.
struct Fault {
  Status status = Status::bad_request;
  std::string message;
  std::string code;  ///< For programs: "context_length_exceeded".
  std::vector<std::pair<std::string, Json>> details;

  /// One shape serves the clients of every dialect.
  [[nodiscard]] Object json() const;
  [[nodiscard]] Response response() const;
};

Fault out_of_memory();

/// An error that says for itself what its client is told.
class Refusal : public Error {
 public:
  explicit Refusal(Fault fault)
      : Error("{}", fault.message), fault_(std::make_shared<Fault>(std::move(fault))) {}

  [[nodiscard]] const Fault& fault() const { return *fault_; }

 private:
  std::shared_ptr<const Fault> fault_;  ///< Copying an exception must not throw.
};

/// The way back to one request's client: either `respond`, or any number of `stream` calls and then
/// `end_stream`. Any thread may call it, and calls take effect in order. None has any effect once
/// the answer is complete or the client has left.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void respond(Response response) = 0;
  /// Sends server-sent events, after a 200 header if they are the first.
  virtual void stream(std::string events) = 0;
  virtual void end_stream() = 0;
  /// As `stream`, for a body of that type which is no events, and so gets no heartbeat.
  virtual void stream_bytes(std::string type, std::string bytes) = 0;
  /// In place of `end_stream`, closes the connection: such a body has no other way to show a
  /// failure.
  virtual void break_off() = 0;

  /// Runs `task` on the network thread, so that a busier thread need not. It must be quick, and
  /// must not throw.
  virtual void defer(std::function<void()> task) = 0;
  /// Runs `task` on a worker, where it may take long. It must not throw.
  virtual void offload(std::function<void()> task) = 0;
  /// Runs `task` on the network thread if the client leaves, or has left, before its answer is
  /// complete.
  virtual void on_abandon(std::function<void()> task) = 0;
};

std::string lower_case(std::string_view text);
/// Replaces each %HH by its byte. Any other percent sign stays.
std::string percent_decoded(std::string_view text);

/// A message without what it quotes, which may be a user's text, and in printable ASCII.
std::string fit_for_log(std::string_view message);

/// One server-sent event.
std::string event(const Json& data, std::string_view name = {});

}  // namespace kamerton::server::http
