#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace kamerton {

using Bytes = std::vector<std::byte>;
using SharedBytes = std::shared_ptr<const Bytes>;

/// A copy to or from the devices, which another thread makes while batches run.
class Transfer {
 public:
  enum class Outcome {
    done,
    damaged,  ///< Its source is gone or spoilt.
    starved,  ///< Memory or descriptors ran out, so it may succeed another time.
    cancelled,
  };

  /// `copy` returns false if its source is damaged.
  explicit Transfer(std::function<bool()> copy);

  /// Makes the copy on the calling thread, unless it has been cancelled.
  void run() { settle(true); }
  /// Waits for a copy that has begun, and keeps one that has not from beginning.
  void cancel();
  void wait() const { outcome_.wait(); }
  /// Whether it is over, or comes to be within `patience`.
  [[nodiscard]] bool over(std::chrono::milliseconds patience = {}) const;
  /// Waits for it. Throws what a device threw.
  [[nodiscard]] Outcome outcome() const { return outcome_.get(); }

 private:
  void settle(bool wanted);

  std::function<bool()> copy_;
  std::atomic<bool> claimed_ = false;
  std::promise<Outcome> promise_;
  std::shared_future<Outcome> outcome_ = promise_.get_future().share();
};

/// A thread that runs transfers in the order given.
class TransferQueue {
 public:
  TransferQueue();
  TransferQueue(const TransferQueue&) = delete;
  TransferQueue& operator=(const TransferQueue&) = delete;
  /// Finishes them first.
  ~TransferQueue();

  std::shared_ptr<Transfer> add(std::function<bool()> copy);

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Transfer>> waiting_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace kamerton
