#include "server/http/connection.h"

#include <fmt/format.h>

#include <boost/asio/dispatch.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/units.h"

namespace kamerton::server::http {
namespace {

namespace beast = boost::beast;

constexpr std::size_t max_header_bytes = std::size_t{32} << 10;
constexpr std::size_t read_bytes = std::size_t{64} << 10;
/// A client that lets this much of a stream pile up is not reading it.
constexpr std::size_t max_backlog_bytes = std::size_t{16} << 20;
constexpr std::chrono::milliseconds header_timeout = std::chrono::seconds(10);
/// Closing a socket with unread input resets it, which can destroy the answer on its way. So what
/// a refused client is still sending is read and dropped, for this long.
constexpr std::chrono::seconds linger_time(2);

/// Keeps a read pending at all times, even while it answers: that is how it sees a client leave.
class Session final : public Connection, public std::enable_shared_from_this<Session> {
 public:
  Session(Socket socket, const Owner& owner)
      : socket_(std::move(socket)),
        input_timer_(socket_.get_executor()),
        output_timer_(socket_.get_executor()),
        owner_(owner) {}

  void start(const std::optional<Fault>& refusal) {
    await_request();
    if (refusal) {
      refuse(refusal->response());
    }
    read();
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
    socket_.close(ignored);  // NOLINT(*-unused-return-value)
    input_timer_.cancel();
    output_timer_.cancel();
    if (const auto task = std::exchange(on_abandon_, nullptr)) {
      task();
    }
    owner_.on_close(*this);
  }

 private:
  enum class Phase { idle, header, body, answering, streaming, flushing, lingering, closed };
  using Parser = beast::http::request_parser<beast::http::string_body>;
  class Answer;

  void await_request() {
    phase_ = Phase::idle;
    request_ = {};
    extra_headers_.clear();
    parser_.emplace();
    parser_->header_limit(max_header_bytes);
    parser_->body_limit(owner_.settings.max_body_bytes);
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
    // Only requests sent ahead of their turn can fill the buffer.
    if (reading_ || phase_ == Phase::closed || input_.size() > read_bytes + max_header_bytes) {
      return;
    }
    reading_ = true;
    socket_.async_read_some(asio::buffer(received_),
                            [self = shared_from_this()](ErrorCode error, std::size_t count) {
                              self->on_read(error, count);
                            });
  }

  void on_read(ErrorCode error, std::size_t count) {
    reading_ = false;
    if (error && receiving() && phase_ != Phase::idle) {
      refuse(Fault{.message = "the request was cut off before its end"}.response());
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
    while (receiving() && input_.size() > 0) {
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
        refuse(diagnose(error).response());
      } else if (phase_ == Phase::header && parser_->is_header_done()) {
        on_header();
      }
      if (phase_ == Phase::body && parser_->is_done()) {
        on_request();
      }
    }
  }

  [[nodiscard]] Fault diagnose(ErrorCode error) const {
    if (error == beast::http::error::body_limit) {
      return {Status::content_too_large,
              fmt::format("the body is over {}", format_bytes(owner_.settings.max_body_bytes))};
    }
    if (error == beast::http::error::header_limit) {
      return {Status::headers_too_large,
              fmt::format("the header is over {}", format_bytes(max_header_bytes))};
    }
    return {.message = fmt::format("the request is not plain HTTP/1.1: {}", error.message())};
  }

  void time_out() {
    refuse(Fault{Status::request_timeout, "the request took too long to arrive"}.response());
  }

  void on_header() {
    const auto& message = parser_->get();
    const std::string target(message.target());
    request_ = {.method = message.method_string(), .path = target.substr(0, target.find('?'))};
    for (const auto& field : message) {
      request_.headers.emplace_back(lower_case(std::string(field.name_string())), field.value());
    }
    chunked_ = message.version() >= 11;
    keep_alive_ = chunked_ && message.keep_alive();
    head_only_ = request_.method == "HEAD";
    extra_headers_ = owner_.guard.cors_headers(request_);
    if (const auto response = owner_.guard.intercept(request_)) {
      keep_alive_ = keep_alive_ && parser_->is_done();
      respond(*response);
      return;
    }
    request_.api_key = owner_.guard.accepted_key(request_);
    phase_ = Phase::body;
    expire_after(input_timer_, owner_.settings.timeout, &Session::time_out);
    if (lower_case(request_.header("expect").value_or("")) == "100-continue") {
      write("HTTP/1.1 100 Continue\r\n\r\n");
    }
  }

  void on_request();

  void refuse(const Response& response) {
    keep_alive_ = false;
    head_only_ = false;
    respond(response);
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

  void respond(const Response& response) {
    const std::string length = response.status == Status::no_content
                                   ? ""
                                   : fmt::format("Content-Length: {}\r\n", response.body.size());
    complete(header_for(response, length) + (head_only_ ? "" : response.body));
  }

  void stream(std::string_view events) {
    std::string text;
    if (phase_ == Phase::answering) {
      phase_ = Phase::streaming;
      text = header_for(
          {.content_type = "text/event-stream", .headers = {{"X-Accel-Buffering", "no"}}},
          chunked_ ? "Transfer-Encoding: chunked\r\n" : "");
      expire_after(input_timer_, owner_.settings.heartbeat, &Session::beat);
    }
    if (!events.empty()) {
      text += chunked_ ? fmt::format("{:x}\r\n{}\r\n", events.size(), events) : events;
    }
    if (queued_.size() > max_backlog_bytes) {
      close();
      return;
    }
    last_event_ = Clock::now();
    write(text);
  }

  void beat() {
    const auto heartbeat = owner_.settings.heartbeat;
    if (Clock::now() >= last_event_ + heartbeat) {
      stream(":\n\n");
    }
    if (phase_ == Phase::streaming) {
      expire_after(input_timer_, last_event_ + heartbeat - Clock::now(), &Session::beat);
    }
  }

  /// Sends the last bytes of an answer.
  void complete(std::string_view text) {
    phase_ = Phase::flushing;
    ++turn_;
    on_abandon_ = nullptr;
    disarm(input_timer_);
    write(text);
  }

  void write(std::string_view text) {
    queued_ += text;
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
    socket_.async_write_some(asio::buffer(sending_) + sent_,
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
      ErrorCode ignored;
      socket_.shutdown(Socket::shutdown_send, ignored);  // NOLINT(*-unused-return-value)
      expire_after(input_timer_, linger_time, &Session::close);
    }
    read();
  }

  Socket socket_;
  Timer input_timer_;  ///< While streaming, no input is due and it times the heartbeat.
  Timer output_timer_;
  const Owner& owner_;
  Phase phase_ = Phase::idle;
  bool draining_ = false;

  std::array<char, read_bytes> received_{};
  beast::flat_buffer input_;
  bool reading_ = false;
  std::optional<Parser> parser_;
  Request request_;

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
      : executor_(session->socket_.get_executor()), session_(session), turn_(session->turn_) {}

  void respond(Response response) override {
    with_session([response = std::move(response)](Session& session) { session.respond(response); });
  }

  void stream(std::string events) override {
    with_session([events = std::move(events)](Session& session) { session.stream(events); });
  }

  void end_stream() override {
    with_session([](Session& session) { session.complete(session.chunked_ ? "0\r\n\r\n" : ""); });
  }

  void defer(std::function<void()> task) override { asio::post(executor_, std::move(task)); }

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
        action(*session);
      }
    });
  }

  Executor executor_;
  std::weak_ptr<Session> session_;
  std::uint64_t turn_;
};

void Session::on_request() {
  phase_ = Phase::answering;
  disarm(input_timer_);
  request_.body = std::move(parser_->get().body());
  owner_.dispatch(std::move(request_), std::make_shared<Answer>(shared_from_this()));
}

}  // namespace

std::shared_ptr<Connection> Connection::open(Socket socket, const Owner& owner,
                                             const std::optional<Fault>& refusal) {
  const auto session = std::make_shared<Session>(std::move(socket), owner);
  session->start(refusal);
  return session;
}

}  // namespace kamerton::server::http
