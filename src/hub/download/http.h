#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "hub/download/settings.h"

namespace kamerton::hub {

/// A failure that may pass: a dropped or silent connection, a busy server.
class TransientError : public NetworkError {
 public:
  using NetworkError::NetworkError;

  /// How long the server asked us to wait. Zero if it did not say.
  std::chrono::seconds retry_after{};
};

/// Makes GET requests, reusing connections. The token goes only to the endpoint's own scheme, host
/// and port, wherever a redirect or a link points.
class HttpClient {
 public:
  /// Takes a part of a successful response's body, and that part's position in the resource.
  using Sink = std::function<void(std::uint64_t position, std::string_view bytes)>;

  explicit HttpClient(const Settings& settings);

  /// Follows redirects, and asks for the bytes from `offset` on, though a server may send them all.
  /// Returns the final status. Throws NetworkError if there is none or the body is cut off.
  long get(std::string url, std::uint64_t offset, const Sink& sink);

  /// A header of the latest response. Empty if it has none of that name.
  [[nodiscard]] std::string header(std::string_view name) const;
  /// The wait that the latest response asks for. Zero if it asks for none.
  [[nodiscard]] std::chrono::seconds retry_after() const;
  /// The start of the latest response's body, if it was not a success.
  [[nodiscard]] const std::string& error_body() const { return error_body_; }

 private:
  struct Transfer;

  long get_once(const std::string& url, std::uint64_t offset, const Sink& sink);
  [[nodiscard]] long status() const;

  const Settings& settings_;
  std::unique_ptr<void, void (*)(void*)> handle_;
  std::map<std::string, std::string> headers_;
  std::string error_body_;
};

/// Percent-encodes all but slashes and unreserved characters.
std::string escape_path(std::string_view path);

}  // namespace kamerton::hub
