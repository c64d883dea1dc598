#pragma once

#include <exception>

#include "service/service.h"

namespace kamerton {

/// Holds requests of one kind, waiting and running, and feeds the engine with them. For the
/// engine's thread alone.
class RequestQueue {
 public:
  RequestQueue() = default;
  RequestQueue(const RequestQueue&) = delete;
  RequestQueue& operator=(const RequestQueue&) = delete;
  virtual ~RequestQueue() = default;

  /// Does nothing if the request is not here.
  virtual void cancel(RequestId id) = 0;
  virtual void step() = 0;
  /// Finishes every request without using the devices.
  virtual void fail_all(const std::exception_ptr& error) = 0;
  [[nodiscard]] virtual int running() const = 0;
};

}  // namespace kamerton
