#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "server/call.h"

namespace kamerton::server {

/// Hands each request to its route, and turns what a route throws into an answer. Any thread may
/// use it.
class Router {
 public:
  struct Options {
    bool metrics = false;
    bool slots = true;
    bool web_page = true;
    /// GET / answers as /health. Monitors of whisper-server ask there, for its page.
    bool root_is_health = false;
    std::string inference_path;  ///< Another path for /inference.
  };

  explicit Router(Options options) : options_(std::move(options)) {}

  /// Until this is called, every route answers that the model is loading.
  void open(ModelPool& models) { models_ = &models; }
  [[nodiscard]] bool is_open() const { return models_ != nullptr; }

  void handle(const http::Request& request, const std::shared_ptr<http::Exchange>& exchange) const;

  [[nodiscard]] http::Handling handling_of(std::string_view path) const;
  [[nodiscard]] bool is_live(const http::Request& request) const;
  /// Whether a path needs no API key: /health, and the page, which asks for the key itself.
  static bool is_public(std::string_view path);

 private:
  /// The path under which the table of routes has it.
  [[nodiscard]] std::string_view canonical(std::string_view path) const;

  Options options_;
  std::atomic<ModelPool*> models_ = nullptr;
};

}  // namespace kamerton::server
