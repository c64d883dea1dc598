#include "server/http/server.h"

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/signal_set.hpp>
#include <csignal>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "server/http/connection.h"

namespace kamerton::server::http {
namespace {

using Acceptor = asio::basic_socket_acceptor<asio::ip::tcp, Executor>;

/// Workers parse, render and tokenize, word whole replies and write uploads. A few keep one long
/// prompt from holding up the rest.
constexpr int worker_threads = 4;
/// Connections over the limit are told so. Past this many more, they are only closed.
constexpr std::size_t max_refusals = 64;
/// Accepting fails while the process is out of descriptors, and would otherwise spin.
constexpr std::chrono::milliseconds accept_pause(100);

Acceptor listen(asio::io_context& context, const Settings& settings) {
  try {
    asio::ip::basic_resolver<asio::ip::tcp, Executor> resolver(context.get_executor());
    const auto found = resolver.resolve(settings.host, std::to_string(settings.port),
                                        asio::ip::resolver_base::passive);
    // Every client reaches "localhost" over IPv4, and only some over IPv6.
    const auto ipv4 = std::ranges::find_if(
        found, [](const auto& entry) { return entry.endpoint().address().is_v4(); });
    return {context.get_executor(), (ipv4 == found.end() ? found.begin() : ipv4)->endpoint()};
  } catch (const boost::system::system_error& error) {
    throw ArgumentError("cannot listen on {} port {}: {}; change --host or --port", settings.host,
                        settings.port, error.code().message());
  }
}

std::string url_of(const asio::ip::tcp::endpoint& endpoint) {
  const std::string address = endpoint.address().to_string();
  return fmt::format("http://{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address,
                     endpoint.port());
}

Access with_own_name(Settings settings) {
  settings.access.hosts.push_back(settings.host);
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
        acceptor_(listen(network_, settings_)),
        url_(url_of(acceptor_.local_endpoint())),
        guard_(with_own_name(settings_), on_loopback()) {
    if (!on_loopback() && settings_.access.api_keys.empty()) {
      log::warning("anyone who can reach {} can use the model; set --api-key", url_);
    }
    accept();
    await_signal();
    threads_.emplace_back([this] { keep_running(network_); });
    for (int count = 0; count < worker_threads; ++count) {
      threads_.emplace_back([this] { keep_running(workers_); });
    }
  }

  [[nodiscard]] const std::string& url() const { return url_; }

  void stop() {
    workers_.stop();
    network_.stop();
    std::ranges::for_each(threads_, &std::thread::join);
    threads_.clear();
    drop_connections();
  }

 private:
  [[nodiscard]] bool on_loopback() const {
    return acceptor_.local_endpoint().address().is_loopback();
  }

  void accept() {
    acceptor_.async_accept([this](ErrorCode error, Socket socket) {
      if (draining_) {
        return;
      }
      if (error) {
        timer_.expires_after(accept_pause);
        timer_.async_wait([this](ErrorCode /*cancelled*/) { accept(); });
        return;
      }
      accept();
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
    const auto connection = Connection::open(std::move(socket), owner_, refusal);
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
    log::info("stopping once the requests in progress are answered; a second signal drops them");
    acceptor_.close();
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

  asio::io_context network_{1};
  asio::io_context workers_;
  Acceptor acceptor_;
  std::string url_;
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

void Server::stop() {
  listener_->stop();
}

const std::string& Server::url() const {
  return listener_->url();
}

}  // namespace kamerton::server::http
