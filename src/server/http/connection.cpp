#include "server/http/connection.h"

#include <fmt/format.h>

#include <boost/asio/dispatch.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <limits>
#include <new>

#include "base/log.h"
#include "base/storage.h"
#include "base/units.h"
#include "formats/diagnosis.h"
#include "server/http/inflow.h"
#include "server/http/spool.h"

namespace kamerton::server::http {
namespace {

namespace beast = boost::beast;

constexpr std::size_t max_header_bytes = std::size_t{32} << 10;
constexpr std::size_t read_bytes = std::size_t{64} << 10;
/// An upload goes to its file in pieces of this size.
constexpr std::size_t spool_bytes = std::size_t{1} << 20;
/// An upload is live only if this much of it, or what came with that, shows it to be.
constexpr std::size_t live_start_bytes = std::size_t{16} << 10;
/// Each part of a live upload of this size must come in time. It is 8 s of a telephone's sound.
constexpr std::size_t live_part_bytes = std::size_t{64} << 10;
/// A client that lets this much of a stream pile up is not reading it.
constexpr std::size_t max_backlog_bytes = std::size_t{16} << 20;
constexpr std::chrono::milliseconds header_timeout = std::chrono::seconds(10);
/// Closing a socket with unread input resets it, which can destroy the answer on its way. So what
/// a refused client is still sending is read and dropped, for this long.
constexpr std::chrono::seconds linger_time(2);

/// A string that grows as the body arrives. Beast's own reserves whatever the header announces.
struct GrowingBody : beast::http::string_body {
  struct reader : beast::http::string_body::reader {
    using beast::http::string_body::reader::reader;

    static void init(const boost::optional<std::uint64_t>& /*length*/, ErrorCode& error) {
      error = {};
    }
  };
};

Fault cut_off() {
  return {.message = "the request was cut off before its end"};
}

/// Keeps a read pending even while it answers: that is how it sees a client leave. Only a full
/// buffer stops that.
class Session final : public Connection, public std::enable_shared_from_this<Session> {
 public:
  Session(std::unique_ptr<Stream> stream, const Owner& owner)
      : stream_(std::move(stream)),
        input_timer_(executor()),
        output_timer_(executor()),
        heartbeat_timer_(executor()),
        owner_(owner) {}

  void start(const std::optional<Fault>& refusal) {
    expire_after(input_timer_, std::min(header_timeout, owner_.settings.timeout), &Session::close);
    stream_->handshake([self = shared_from_this(), refusal](ErrorCode error, std::size_t) {
      if (error || self->phase_ == Phase::closed) {
        log::debug("a TLS handshake failed: {}", error.message());
        self->close();
        return;
      }
      self->await_request();
      if (refusal) {
        self->refuse(refusal->response());
      }
      self->read();
    });
  }

  void drain() override {
    draining_ = true;
    if (phase_ == Phase::idle) {
      close();
    }
  }

  void close() override {
    if (phase_ == Phase::closed) {
      return;
    }
    const auto self = shared_from_this();
    phase_ = Phase::closed;
    ErrorCode ignored;
    stream_->socket().close(ignored);  // NOLINT(*-unused-return-value)
    input_timer_.cancel();
    output_timer_.cancel();
    heartbeat_timer_.cancel();
    drop_spool();
    abandon();
    end_inflow(cut_off());
    owner_.on_close(*this);
  }

 private:
  enum class Phase { idle, header, body, answering, streaming, flushing, lingering, closed };
  using Parser = beast::http::request_parser<GrowingBody>;
  class Answer;

  [[nodiscard]] Executor executor() const { return stream_->socket().get_executor(); }

  void abandon() {
    if (const auto task = std::exchange(on_abandon_, nullptr)) {
      task();
    }
  }

  void await_request() {
    phase_ = Phase::idle;
    request_ = {};
    request_line_.clear();
    handling_ = Handling::usual;
    extra_headers_.clear();
    parser_.emplace();
    parser_->header_limit(max_header_bytes);
    parser_->body_limit(std::numeric_limits<std::uint64_t>::max());  // Until the path is known.
    expire_after(input_timer_, owner_.settings.timeout, &Session::close);
  }

  /// Calls `action` unless the timer is set again or disarmed first.
  void expire_after(Timer& timer, Clock::duration delay, void (Session::*action)()) {
    timer.expires_after(delay);
    timer.async_wait([self = shared_from_this(), &timer, action](ErrorCode error) {
      if (!error && timer.expiry() <= Clock::now() && self->phase_ != Phase::closed) {
        ((*self).*action)();
      }
    });
  }

  static void disarm(Timer& timer) { timer.expires_at(Clock::time_point::max()); }

  void read() {
    // Only requests sent ahead of their turn, or an upload that outruns the disk or its reader, can
    // fill the buffer.
    if (reading_ || phase_ == Phase::closed || input_.size() > read_bytes + max_header_bytes) {
      return;
    }
    reading_ = true;
    stream_->read_some(asio::buffer(received_),
                       [self = shared_from_this()](ErrorCode error, std::size_t count) {
                         self->on_read(error, count);
                       });
  }

  void on_read(ErrorCode error, std::size_t count) {
    reading_ = false;
    if (error && receiving() && phase_ != Phase::idle) {
      refuse(cut_off().response());
    } else if (error) {
      close();
    } else {
      if (phase_ != Phase::lingering) {
        input_.commit(asio::buffer_copy(input_.prepare(count), asio::buffer(received_, count)));
      }
      parse();
      read();
    }
  }

  [[nodiscard]] bool receiving() const { return phase_ <= Phase::body; }

  void parse() {
    try {
      parse_input();
      if (phase_ == Phase::body && may_be_live_ && !paused_) {
        start_if_live();
      }
    } catch (const std::bad_alloc&) {
      parser_.reset();
      give_up(out_of_memory());
    }
  }

  void parse_input() {
    while ((receiving() || inflow_) && !paused_ && input_.size() > 0) {
      if (phase_ == Phase::idle) {
        phase_ = Phase::header;
        expire_after(input_timer_, std::min(header_timeout, owner_.settings.timeout),
                     &Session::time_out);
      }
      ErrorCode error;
      input_.consume(parser_->put(input_.data(), error));
      if (error == beast::http::error::need_more) {
        if (input_.size() <= max_header_bytes) {
          return;
        }
        error = beast::http::error::header_limit;
      }
      if (error) {
        give_up(diagnose(error));
      } else if (phase_ == Phase::header && parser_->is_header_done()) {
        on_header();
      }
      if (phase_ == Phase::body) {
        on_body();
      } else if (inflow_) {
        on_live_body();
      }
    }
  }

  /// For a request that cannot be read to its end. A route that is reading a live one is already
  /// answering, and so gives the reason itself.
  void give_up(const Fault& fault) {
    if (inflow_ && inflow_->has_reader()) {
      end_inflow(fault);
    } else {
      abandon();
      refuse(fault.response());
    }
  }

  void on_body() {
    std::string& body = parser_->get().body();
    if (spool_ && (parser_->is_done() || body.size() >= spool_bytes)) {
      spool(std::exchange(body, {}), parser_->is_done());
    } else if (parser_->is_done()) {
      request_.body = std::move(body);
      on_request();
    }
  }

  void start_if_live() {
    std::string& body = parser_->get().body();
    const auto start = std::as_bytes(std::span(body));
    may_be_live_ = start.size() < live_start_bytes;
    request_.upload = Storage::adopt({start.begin(), start.end()});
    if (!owner_.settings.is_live(request_)) {
      return;
    }
    body.clear();
    spool_.reset();
    keep_alive_ = false;  // The answer may end before the body does.
    request_.inflow = std::make_shared<Inflow>([weak = weak_from_this(), network = executor()] {
      asio::post(network, [weak] {
        if (const auto self = weak.lock(); self && self->inflow_) {
          self->resume();
        }
      });
    });
    inflow_ = request_.inflow;
    on_request();
    await_live_part();
  }

  void await_live_part() {
    live_part_left_ = live_part_bytes;
    expire_after(input_timer_, owner_.settings.timeout, &Session::time_out);
  }

  void on_live_body() {
    const std::string piece = std::exchange(parser_->get().body(), {});
    paused_ = !inflow_->add(piece);
    if (parser_->is_done()) {
      end_inflow(std::nullopt);
    } else if (paused_ || piece.size() >= live_part_left_) {
      await_live_part();
    } else {
      live_part_left_ -= piece.size();
    }
  }

  /// Once a live upload's reader has made room.
  void resume() {
    paused_ = false;
    await_live_part();
    parse();
    read();
  }

  void end_inflow(std::optional<Fault> fault) {
    if (const auto inflow = std::exchange(inflow_, nullptr)) {
      disarm(input_timer_);
      inflow->end(std::move(fault));
    }
  }

  /// Has a worker write a piece of the upload. Parsing waits until it has.
  void spool(std::string piece, bool is_last) {
    asio::post(owner_.workers, [self = shared_from_this(), network = executor(), spool = spool_,
                                piece = std::move(piece), is_last]() mutable {
      std::shared_ptr<const Storage> upload;
      std::optional<Fault> fault;
      try {
        if (is_last) {
          upload = spool->finish(piece);
        } else {
          spool->append(piece);
        }
      } catch (const std::exception& error) {
        fault = {Status::unavailable, error.what()};
      }
      asio::post(network,
                 [self = std::move(self), upload, fault] { self->on_spooled(upload, fault); });
    });
    paused_ = true;
  }

  /// `upload` is null until it is complete.
  void on_spooled(const std::shared_ptr<const Storage>& upload, const std::optional<Fault>& fault) {
    paused_ = false;
    if (phase_ != Phase::body) {
      return;
    }
    if (fault) {
      refuse(fault->response());
    } else if (upload) {
      spool_.reset();
      request_.upload = upload;
      on_request();
    } else {
      expire_after(input_timer_, owner_.settings.timeout, &Session::time_out);
      parse();
    }
    read();
  }

  /// On a worker, because freeing a large file takes the system a while.
  void drop_spool() {
    if (spool_) {
      asio::post(owner_.workers, [spool = std::move(spool_)] {});
    }
  }

  [[nodiscard]] std::uint64_t body_limit() const {
    const Settings& settings = owner_.settings;
    return handling_ == Handling::upload ? settings.max_upload_bytes : settings.max_body_bytes;
  }

  [[nodiscard]] Fault diagnose(ErrorCode error) const {
    if (error == beast::http::error::body_limit) {
      return {Status::content_too_large,
              fmt::format("the body is over {}; send less, or raise {}", format_bytes(body_limit()),
                          handling_ == Handling::upload ? "--max-upload" : "--max-body")};
    }
    if (error == beast::http::error::header_limit) {
      return {Status::headers_too_large,
              fmt::format("the header is over {}", format_bytes(max_header_bytes))};
    }
    return {.message = fmt::format("the request is not plain HTTP/1.1: {}", error.message())};
  }

  void time_out() {
    if (!inflow_ || !paused_) {
      give_up({Status::request_timeout, "the request took too long to arrive"});
    } else if (!inflow_->has_reader()) {  // A reader will make room, and `resume` times it anew.
      give_up({Status::unavailable,
               "the live upload waited too long for its turn; try again, or raise -np"});
    }
  }

  /// Returns the answer to a request whose path lacks it.
  std::optional<Response> take_off_prefix() {
    const std::string& prefix = owner_.settings.prefix;
    std::string& path = request_.path;
    if (prefix.empty()) {
      return std::nullopt;
    }
    if (path == prefix && request_.method == "GET") {
      path = "/";
      // The page's links are relative to a folder.
      return Response{.status = Status::temporary_redirect,
                      .headers = {{"Location", prefix + "/"}}};
    }
    if (path != prefix && !path.starts_with(prefix + "/")) {
      return Fault{Status::not_found, fmt::format("there is no route {}; every path starts with {}",
                                                  quote(path), prefix)}
          .response();
    }
    path = path == prefix ? "/" : path.substr(prefix.size());
    return std::nullopt;
  }

  void on_header() {
    const auto& message = parser_->get();
    const std::string target(message.target());
    request_ = {.method = message.method_string()};
    request_.set_target(target);
    for (const auto& field : message) {
      request_.headers.emplace_back(lower_case(std::string(field.name_string())), field.value());
    }
    request_line_ = request_.method + ' ' + request_.path;
    std::optional<Response> early = take_off_prefix();
    handling_ = owner_.settings.handling_of(request_.path);
    chunked_ = message.version() >= 11;
    keep_alive_ = chunked_ && message.keep_alive();
    head_only_ = request_.method == "HEAD";
    extra_headers_ = owner_.guard.cors_headers(request_);
    if (std::optional<Response> refusal = owner_.guard.intercept(request_)) {
      early = std::move(refusal);
    }
    if (early) {
      keep_alive_ = keep_alive_ && parser_->is_done();
      respond(std::move(*early));
      return;
    }
    if (parser_->content_length().value_or(0) > body_limit()) {
      refuse(diagnose(beast::http::error::body_limit).response());
      return;
    }
    parser_->body_limit(body_limit());
    if (handling_ == Handling::upload) {
      spool_ = std::make_shared<Spool>(owner_.settings.upload_folder);
    }
    may_be_live_ = spool_ && parser_->chunked();
    request_.api_key = owner_.guard.accepted_key(request_);
    phase_ = Phase::body;
    expire_after(input_timer_, owner_.settings.timeout, &Session::time_out);
    if (lower_case(request_.header("expect").value_or("")) == "100-continue") {
      write("HTTP/1.1 100 Continue\r\n\r\n");
    }
  }

  void on_request();

  void refuse(Response response) {
    keep_alive_ = false;
    head_only_ = false;
    drop_spool();
    respond(std::move(response));
  }

  std::string header_for(const Response& response, std::string_view framing) {
    keep_alive_ = keep_alive_ && !draining_;
    const auto status = static_cast<unsigned>(response.status);
    std::string text = fmt::format(
        "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nX-Content-Type-Options: nosniff\r\n"
        "Cache-Control: no-store\r\nConnection: {}\r\n{}",
        status, std::string(obsolete_reason(beast::http::int_to_status(status))),
        response.content_type, keep_alive_ ? "keep-alive" : "close", framing);
    for (const Headers* headers : {&response.headers, &std::as_const(extra_headers_)}) {
      for (const auto& [name, value] : *headers) {
        text += fmt::format("{}: {}\r\n", name, value);
      }
    }
    return text + "\r\n";
  }

  void respond(Response response) {
    // A monitor asks for /health many times while the model loads.
    const bool is_routine =
        handling_ == Handling::instant && response.status == Status::unavailable;
    if (!response.complaint.empty() && !is_routine) {
      log::info("{} got status {}: {}", request_line_.empty() ? "a request" : quote(request_line_),
                static_cast<int>(response.status), fit_for_log(response.complaint));
    }
    if (handling_ == Handling::json_lines && !response.complaint.empty()) {
      response.body = Object{{"error", response.complaint}}.text();
    }
    const std::string length = response.status == Status::no_content
                                   ? ""
                                   : fmt::format("Content-Length: {}\r\n", response.body.size());
    std::string header = header_for(response, length);
    if (head_only_) {
      complete(std::move(header));
    } else if (response.body.size() < read_bytes) {
      complete(header + response.body);
    } else {
      write(std::move(header));
      complete(std::move(response.body));
    }
  }

  /// With no `own_type`, they are events in the form that the route has.
  void stream(std::string_view events, const std::string& own_type = {}) {
    std::string text;
    if (phase_ == Phase::answering) {
      phase_ = Phase::streaming;
      const char* type =
          handling_ == Handling::json_lines ? "application/x-ndjson" : "text/event-stream";
      text = header_for({.content_type = own_type.empty() ? type : own_type,
                         .headers = {{"X-Accel-Buffering", "no"}}},
                        chunked_ ? "Transfer-Encoding: chunked\r\n" : "");
      if (own_type.empty()) {
        expire_after(heartbeat_timer_, owner_.settings.heartbeat, &Session::beat);
      }
    }
    if (!events.empty()) {
      text += chunked_ ? fmt::format("{:x}\r\n{}\r\n", events.size(), events) : events;
    }
    if (queued_.size() > max_backlog_bytes) {
      close();
      return;
    }
    last_event_ = Clock::now();
    write(std::move(text));
  }

  void beat() {
    const auto heartbeat = owner_.settings.heartbeat;
    if (Clock::now() >= last_event_ + heartbeat) {
      stream(handling_ == Handling::json_lines ? " " : ":\n\n");
    }
    if (phase_ == Phase::streaming) {
      expire_after(heartbeat_timer_, last_event_ + heartbeat - Clock::now(), &Session::beat);
    }
  }

  /// Sends the last bytes of an answer.
  void complete(std::string text) {
    phase_ = Phase::flushing;
    ++turn_;
    on_abandon_ = nullptr;
    end_inflow(cut_off());
    disarm(input_timer_);
    disarm(heartbeat_timer_);
    write(std::move(text));
  }

  void write(std::string text) {
    queued_ = queued_.empty() ? std::move(text) : std::move(queued_) + text;
    if (!writing_) {
      flush();
    }
  }

  void flush() {
    if (sent_ == sending_.size()) {
      sending_ = std::exchange(queued_, {});
      sent_ = 0;
    }
    writing_ = true;
    expire_after(output_timer_, owner_.settings.timeout, &Session::close);
    stream_->write_some(asio::buffer(sending_) + sent_,
                        [self = shared_from_this()](ErrorCode error, std::size_t count) {
                          self->on_write(error, count);
                        });
  }

  void on_write(ErrorCode error, std::size_t count) {
    writing_ = false;
    sent_ += count;
    disarm(output_timer_);
    if (error || phase_ == Phase::closed) {
      close();
    } else if (sent_ < sending_.size() || !queued_.empty()) {
      flush();
    } else if (phase_ == Phase::flushing) {
      sending_ = std::string();
      sent_ = 0;
      on_answered();
    }
  }

  void on_answered() {
    if (keep_alive_ && !draining_) {
      await_request();
      parse();
    } else {
      phase_ = Phase::lingering;
      input_.clear();
      stream_->end_output([self = shared_from_this()](ErrorCode, std::size_t) {});
      expire_after(input_timer_, linger_time, &Session::close);
    }
    read();
  }

  std::unique_ptr<Stream> stream_;
  Timer input_timer_;
  Timer output_timer_;
  Timer heartbeat_timer_;
  const Owner& owner_;
  Phase phase_ = Phase::idle;
  bool draining_ = false;

  std::array<char, read_bytes> received_{};
  beast::flat_buffer input_;
  bool reading_ = false;
  std::optional<Parser> parser_;
  Request request_;
  std::string request_line_;  ///< For the log: the method and the path.
  Handling handling_ = Handling::usual;
  std::shared_ptr<Spool> spool_;  ///< While an upload arrives.
  bool may_be_live_ = false;
  std::shared_ptr<Inflow> inflow_;  ///< In place of `spool_`, while a live one arrives.
  std::size_t live_part_left_ = 0;
  bool paused_ = false;  ///< Parsing waits for one of those two.

  std::uint64_t turn_ = 0;  ///< How many answers are complete.
  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;
  Headers extra_headers_;
  std::function<void()> on_abandon_;
  Clock::time_point last_event_;

  std::string sending_;
  std::size_t sent_ = 0;
  std::string queued_;
  bool writing_ = false;
};

/// Carries calls from any thread to the session, as long as it is still on the same request.
class Session::Answer final : public Exchange {
 public:
  explicit Answer(const std::shared_ptr<Session>& session)
      : executor_(session->executor()),
        workers_(session->owner_.workers),
        session_(session),
        turn_(session->turn_) {}

  void respond(Response response) override {
    with_session([response = std::move(response)](Session& session) mutable {
      session.respond(std::move(response));
    });
  }

  void stream(std::string events) override {
    with_session([events = std::move(events)](Session& session) { session.stream(events); });
  }

  void end_stream() override {
    with_session([](Session& session) { session.complete(session.chunked_ ? "0\r\n\r\n" : ""); });
  }

  void stream_bytes(std::string type, std::string bytes) override {
    with_session([type = std::move(type), bytes = std::move(bytes)](Session& session) {
      session.stream(bytes, type);
    });
  }

  void break_off() override {
    with_session([](Session& session) { session.close(); });
  }

  void defer(std::function<void()> task) override { asio::post(executor_, std::move(task)); }

  void offload(std::function<void()> task) override { asio::post(workers_, std::move(task)); }

  void on_abandon(std::function<void()> task) override {
    with_session([task](Session& session) { session.on_abandon_ = task; }, task);
  }

 private:
  void with_session(std::function<void(Session&)> action, std::function<void()> if_left = {}) {
    asio::dispatch(executor_, [weak = session_, turn = turn_, action = std::move(action),
                               if_left = std::move(if_left)] {
      const auto session = weak.lock();
      if (!session || session->phase_ == Phase::closed) {
        if (if_left) {
          if_left();
        }
      } else if (session->turn_ == turn) {
        try {
          action(*session);
        } catch (const std::bad_alloc&) {
          session->close();  // Part of the answer may be lost, and the client must not wait for it.
        }
      }
    });
  }

  Executor executor_;
  Executor workers_;
  std::weak_ptr<Session> session_;
  std::uint64_t turn_;
};

void Session::on_request() {
  phase_ = Phase::answering;
  disarm(input_timer_);
  auto task = [&handler = owner_.handler, request = std::move(request_),
               answer = std::make_shared<Answer>(shared_from_this())] { handler(request, answer); };
  if (handling_ == Handling::instant) {
    task();
  } else {
    asio::post(owner_.workers, std::move(task));
  }
}

}  // namespace

std::shared_ptr<Connection> Connection::open(std::unique_ptr<Stream> stream, const Owner& owner,
                                             const std::optional<Fault>& refusal) {
  const auto session = std::make_shared<Session>(std::move(stream), owner);
  session->start(refusal);
  return session;
}

}  // namespace kamerton::server::http
