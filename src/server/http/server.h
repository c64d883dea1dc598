#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/http/guard.h"
#include "server/http/message.h"

namespace kamerton::server::http {

struct Settings {
  /// Names, addresses, and paths of Unix sockets, which end with ".sock".
  std::vector<std::string> hosts{"127.0.0.1"};
  int port = 8080;          ///< 0: any that is free.
  bool reuse_port = false;  ///< Other processes may listen on it too.
  /// Every path starts with this, which the handler and `access` never see. No slash ends it.
  std::string prefix;
  std::string certificate_file;  ///< For TLS, in PEM, as is the key.
  std::string key_file;
  Access access;
  std::function<Handling(std::string_view path)> handling_of;
  /// Whether a chunked upload that starts as this one is *live*: answered while the rest arrives.
  /// The network thread asks as its first few kibibytes come.
  std::function<bool(const Request&)> is_live;
  std::function<void()> on_drain;  ///< If set, the network thread calls it as draining starts.

  int max_connections = 512;
  std::uint64_t max_body_bytes = std::uint64_t{128} << 20;
  /// The most that a WAV file can hold: over six hours at the quality of a CD.
  std::uint64_t max_upload_bytes = std::uint64_t{4} << 30;
  /// Not /tmp, which many systems keep in memory.
  std::filesystem::path upload_folder = "/var/tmp";
  /// How long a client may take to send a body, each mebibyte of an upload or each 64 KiB of a live
  /// one, or to take output, and may stay idle. A header gets at most ten seconds.
  std::chrono::milliseconds timeout = std::chrono::seconds(120);
  /// A stream that has been silent for this long gets a comment, so that no proxy gives up on it.
  std::chrono::milliseconds heartbeat = std::chrono::seconds(5);
  /// How long answers in progress get to finish after SIGTERM.
  std::chrono::milliseconds drain = std::chrono::seconds(30);

  [[nodiscard]] bool uses_tls() const { return !certificate_file.empty() || !key_file.empty(); }
};

/// An HTTP/1.1 server. One thread does all of its input and output and never blocks; a few
/// workers run the handler.
///
/// SIGTERM or SIGINT drains it: it takes no more requests, and stops when those in progress are
/// answered. A second signal drops them.
class Server {
 public:
  /// Must not throw. The answer may come later, from any thread.
  using Handler = std::function<void(const Request&, const std::shared_ptr<Exchange>&)>;

  /// Starts serving. Throws ArgumentError if it cannot listen. `on_stop` is called on the network
  /// thread once the server has drained. No exchange may outlive the server.
  Server(Settings settings, Handler handler, std::function<void()> on_stop);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  /// Stops as at a first signal: once the requests in progress are answered. It returns at once.
  void drain();
  /// Drops every connection and waits for the threads, after which the handler is never called.
  void stop();

  /// "http://127.0.0.1:8080", with the prefix. Of several, the first.
  [[nodiscard]] const std::string& url() const;

 private:
  class Listener;

  std::unique_ptr<Listener> listener_;
};

}  // namespace kamerton::server::http
