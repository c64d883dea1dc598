#pragma once

#include <cstddef>
#include <exception>
#include <mutex>
#include <span>
#include <vector>

#include "backends/gpu/level_zero/driver.h"

namespace kamerton::gpu::level_zero {

/// Runs one device's commands in order, through an immediate list, which starts each as it is
/// appended. Transfers pass through one host allocation, since the driver would have to pin and map
/// plain memory anew for each. Any thread may use it.
class Stream {
 public:
  Stream(ze_driver_handle_t driver, ze_context_handle_t context, ze_device_handle_t device);

  /// `record` adds one command to the list that it is given.
  template <typename Record>
  void append(std::string_view action, Record record) {
    guarded([&] {
      check(record(list_.get()), action);
      order(action);
    });
  }

  void write(std::byte* device, std::span<const std::byte> host);
  /// `host` is filled by the time that `finish` returns.
  void read(const std::byte* device, std::span<std::byte> host);
  /// Once a wait has failed or a read is lost, this always throws, since any queue may own it.
  void finish();

 private:
  /// A read that has only reached the staging memory.
  struct Delivery {
    std::span<const std::byte> staged;
    std::byte* host;
  };

  /// Runs `work` under the mutex. A failure drops the deliveries, whose memory may go with it.
  template <typename Work>
  void guarded(Work work) {
    const std::scoped_lock lock(mutex_);
    try {
      work();
    } catch (...) {
      if (!deliveries_.empty()) {
        failure_ = std::current_exception();
      }
      deliveries_.clear();
      throw;
    }
  }

  // These need the mutex to be held.

  /// Makes later commands wait for the one just appended.
  void order(std::string_view action);
  void copy(std::string_view action, std::byte* to, const std::byte* from, std::size_t bytes);
  /// Up to that many bytes of the staging memory, which are free until the next `drain`.
  std::span<std::byte> stage(std::size_t bytes);
  void drain();

  const Loader& ze_ = loader();
  bool in_order_;  ///< The list needs no barriers.
  std::mutex mutex_;
  std::shared_ptr<void> staging_;
  Owned<ze_event_pool_handle_t> events_;
  Owned<ze_event_handle_t> drained_;
  Owned<ze_command_list_handle_t> list_;
  bool busy_ = false;
  std::size_t staged_bytes_ = 0;
  std::vector<Delivery> deliveries_;
  std::exception_ptr failure_;
};

}  // namespace kamerton::gpu::level_zero
