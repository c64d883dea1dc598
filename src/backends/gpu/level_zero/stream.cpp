#include "backends/gpu/level_zero/stream.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace kamerton::gpu::level_zero {
namespace {

std::uint32_t compute_group(ze_device_handle_t device) {
  const auto groups =
      list(ze_command_queue_group_properties_t{ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES},
           loader().zeDeviceGetCommandQueueGroupProperties, device);
  const auto found = std::ranges::find_if(groups, [](const auto& group) {
    return (group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE) != 0;
  });
  if (found == groups.end()) {
    throw DeviceError("Level Zero offers no queue that runs kernels; use another -dev");
  }
  return found - groups.begin();
}

}  // namespace

Stream::Stream(ze_context_handle_t context, ze_device_handle_t device)
    : context_(context), device_(device), group_(compute_group(device)) {
  const ze_command_queue_desc_t request{.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                        .ordinal = group_,
                                        .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
  queue_ = create<ze_command_queue_handle_t>("create a queue", ze_.zeCommandQueueCreate, context_,
                                             device_, &request);
}

void Stream::flush() {
  const std::scoped_lock lock(mutex_);
  if (recorded_ > 0) {
    submit();
  }
}

void Stream::finish() {
  const std::scoped_lock lock(mutex_);
  if (recorded_ > 0) {
    submit();
  }
  if (submitted_ > 0) {
    check(ze_.zeCommandQueueSynchronize(queue_.get(), std::numeric_limits<std::uint64_t>::max()),
          "finish its work");
  }
  for (; submitted_ > 0; --submitted_) {
    check(ze_.zeCommandListReset(lists_[submitted_ - 1].get()), "reuse a command list");
  }
}

ze_command_list_handle_t Stream::open_list() {
  if (submitted_ == lists_.size()) {
    const ze_command_list_desc_t request{.stype = ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC,
                                         .commandQueueGroupOrdinal = group_};
    lists_.push_back(create<ze_command_list_handle_t>(
        "create a command list", ze_.zeCommandListCreate, context_, device_, &request));
  }
  return lists_[submitted_].get();
}

void Stream::submit() {
  ze_command_list_handle_t list = lists_[submitted_++].get();
  recorded_ = 0;
  check(ze_.zeCommandListClose(list), "close a command list");
  check(ze_.zeCommandQueueExecuteCommandLists(queue_.get(), 1, &list, nullptr), "start its work");
}

}  // namespace kamerton::gpu::level_zero
