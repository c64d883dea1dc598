#include "server/http/server.h"

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/signal_set.hpp>
#include <csignal>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/log.h"
#include "server/http/connection.h"
#include "server/http/port.h"

namespace kamerton::server::http {
namespace {

/// Workers parse, render and tokenize, word whole replies and write uploads. A few keep one long
/// prompt from holding up the rest.
constexpr int worker_threads = 4;
/// Connections over the limit are told so. Past this many more, they are only closed.
constexpr std::size_t max_refusals = 64;
/// Accepting fails while the process is out of descriptors, and would otherwise spin.
constexpr std::chrono::milliseconds accept_pause(100);

Access with_own_names(Settings settings) {
  std::vector<std::string>& names = settings.access.hosts;
  names.insert(names.end(), settings.hosts.begin(), settings.hosts.end());
  return settings.access;
}

/// Runs a context until it is stopped. One task's failure, such as a failed allocation, is not the
/// server's.
void keep_running(asio::io_context& context) {
  const auto work = asio::make_work_guard(context);
  while (!context.stopped()) {
    try {
      context.run();
    } catch (const std::exception& error) {
      log::error("a connection failed: {}", error.what());
    }
  }
}

}  // namespace

class Server::Listener {
 public:
  Listener(Settings settings, Handler handler, std::function<void()> on_stop)
      : settings_(std::move(settings)),
        handler_(std::move(handler)),
        on_stop_(std::move(on_stop)),
        make_stream_(Stream::factory(settings_)),
        ports_(Port::open_all(network_.get_executor(), settings_)),
        guard_(with_own_names(settings_), std::ranges::all_of(ports_, &Port::local)) {
    for (Port& port : ports_) {
      if (!port.local && settings_.access.api_keys.empty()) {
        log::warning("anyone who can reach {} can use the model; set --api-key", port.url);
      }
      accept(port);
    }
    await_signal();
    threads_.emplace_back([this] { keep_running(network_); });
    for (int count = 0; count < worker_threads; ++count) {
      threads_.emplace_back([this] { keep_running(workers_); });
    }
  }

  [[nodiscard]] const std::string& url() const { return ports_.front().url; }

  void request_drain() {
    asio::post(network_, [this] {
      if (!draining_) {
        drain();
      }
    });
  }

  void stop() {
    workers_.stop();
    network_.stop();
    std::ranges::for_each(threads_, &std::thread::join);
    threads_.clear();
    drop_connections();
  }

 private:
  void accept(Port& port) {
    port.acceptor.async_accept([this, &port](ErrorCode error, Socket socket) {
      if (draining_) {
        return;
      }
      if (error) {
        port.pause.expires_after(accept_pause);
        port.pause.async_wait([this, &port](ErrorCode /*cancelled*/) { accept(port); });
        return;
      }
      accept(port);
      admit(std::move(socket));
    });
  }

  void admit(Socket socket) {
    const auto limit = static_cast<std::size_t>(settings_.max_connections);
    if (connections_.size() >= limit + max_refusals) {
      return;
    }
    std::optional<Fault> refusal;
    if (connections_.size() >= limit) {
      refusal = {Status::too_many_requests,
                 fmt::format("the server has its limit of {} connections; try again, or raise "
                             "--max-connections",
                             limit)};
    }
    ErrorCode ignored;
    socket.set_option(asio::ip::tcp::no_delay(true), ignored);  // NOLINT(*-unused-return-value)
    const auto connection = Connection::open(make_stream_(std::move(socket)), owner_, refusal);
    connections_.emplace(connection.get(), connection);
  }

  void await_signal() {
    signals_.async_wait([this](ErrorCode error, int /*signal*/) {
      if (error) {
        return;
      }
      await_signal();
      if (draining_) {
        drop_connections();
      } else {
        drain();
      }
    });
  }

  void drain() {
    log::info("stopping once the requests in progress are answered; a signal now drops them");
    for (Port& port : ports_) {
      port.acceptor.close();
    }
    if (settings_.on_drain) {
      settings_.on_drain();
    }
    for (const auto& [key, connection] : Connections(connections_)) {
      connection->drain();
    }
    draining_ = true;
    timer_.expires_after(settings_.drain);
    timer_.async_wait([this](ErrorCode /*cancelled*/) { drop_connections(); });
    stop_if_drained();
  }

  void drop_connections() {
    for (const auto& [key, connection] : Connections(connections_)) {
      connection->close();
    }
  }

  void stop_if_drained() {
    if (draining_ && connections_.empty()) {
      on_stop_();
    }
  }

  using Connections = std::unordered_map<Connection*, std::shared_ptr<Connection>>;

  Settings settings_;
  Handler handler_;
  std::function<void()> on_stop_;
  Stream::Factory make_stream_;

  asio::io_context network_{1};
  asio::io_context workers_;
  std::list<Port> ports_;
  Guard guard_;
  asio::basic_signal_set<Executor> signals_{network_.get_executor(), SIGINT, SIGTERM};
  Timer timer_{network_.get_executor()};
  bool draining_ = false;

  Connection::Owner owner_{.settings = settings_,
                           .guard = guard_,
                           .handler = handler_,
                           .workers = workers_.get_executor(),
                           .on_close = [this](Connection& connection) {
                             connections_.erase(&connection);
                             stop_if_drained();
                           }};
  Connections connections_;
  std::vector<std::thread> threads_;  ///< Before version 20, libc++ has no std::jthread.
};

Server::Server(Settings settings, Handler handler, std::function<void()> on_stop)
    : listener_(std::make_unique<Listener>(std::move(settings), std::move(handler),
                                           std::move(on_stop))) {}

Server::~Server() {
  stop();
}

void Server::drain() {
  listener_->request_drain();
}

void Server::stop() {
  listener_->stop();
}

const std::string& Server::url() const {
  return listener_->url();
}

}  // namespace kamerton::server::http
