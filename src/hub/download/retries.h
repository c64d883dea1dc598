#pragma once

#include <chrono>

#include "hub/download/http.h"

namespace kamerton::hub {

/// Paces the attempts at one request.
class Retries {
 public:
  /// The hub counts requests over five minutes, so it never asks for longer.
  static constexpr std::chrono::seconds usual_patience{300};

  /// `patience` is the longest wait that a server may ask for.
  explicit Retries(std::chrono::seconds patience = usual_patience) : patience_(patience) {}

  /// Sleeps until the next attempt is due, or throws `error` if there is to be none.
  void wait_after(const TransientError& error);
  /// For an attempt that got further than those before it.
  void reset() { failures_ = 0; }

 private:
  std::chrono::seconds patience_;
  int failures_ = 0;
};

}  // namespace kamerton::hub
