#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "server/http/message.h"

namespace kamerton::server::http {

/// The rest of a body whose request is answered while it arrives. The connection adds to it, and
/// one other thread reads. It holds little, so a client that outruns the reader has to wait.
class Inflow {
 public:
  static constexpr std::size_t capacity = std::size_t{1} << 20;

  /// `on_room` is called on the reader's thread when it stops being full, unless it has ended.
  explicit Inflow(std::function<void()> on_room) : on_room_(std::move(on_room)) {}

  /// Returns whether it has room for more.
  bool add(std::string_view bytes);
  /// Only the first call counts. With a fault, the body is incomplete.
  void end(std::optional<Fault> fault = {});

  /// Whether the reader has begun. Until then the request waits for its turn.
  [[nodiscard]] bool has_reader() const { return has_reader_; }

  /// Waits for at least one byte, and returns how many it wrote. Past the end it returns 0, or
  /// throws the fault as a Refusal.
  std::size_t read(std::span<char> bytes);

 private:
  std::function<void()> on_room_;
  std::atomic<bool> has_reader_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string held_;
  bool ended_ = false;
  std::optional<Fault> fault_;
};

}  // namespace kamerton::server::http
