#pragma once

#include <mutex>
#include <vector>

#include "backends/gpu/level_zero/driver.h"

namespace kamerton::gpu::level_zero {

/// Runs one device's commands in order. Level Zero orders only what a barrier separates, and runs
/// only closed lists, so commands go in short lists, which the device works through while the next
/// is recorded. Any thread may use it.
class Stream {
 public:
  Stream(ze_context_handle_t context, ze_device_handle_t device);

  /// `record` adds one command to the list that it is given.
  template <typename Record>
  void append(std::string_view action, Record record) {
    const std::scoped_lock lock(mutex_);
    ze_command_list_handle_t list = open_list();
    check(record(list), action);
    check(ze_.zeCommandListAppendBarrier(list, nullptr, 0, nullptr), action);
    if (++recorded_ == list_commands) {
      submit();
    }
  }

  void flush();
  void finish();

 private:
  static constexpr int list_commands = 64;

  ze_command_list_handle_t open_list();
  void submit();

  const Loader& ze_ = loader();
  ze_context_handle_t context_;
  ze_device_handle_t device_;
  std::uint32_t group_;
  std::mutex mutex_;
  Owned<ze_command_queue_handle_t> queue_;
  /// The first `submitted_` are running, and the next holds `recorded_` commands. They are reused.
  std::vector<Owned<ze_command_list_handle_t>> lists_;
  std::size_t submitted_ = 0;
  int recorded_ = 0;
};

}  // namespace kamerton::gpu::level_zero
