#include "backends/gpu/level_zero/stream.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kamerton::gpu::level_zero {
namespace {

constexpr std::size_t staging_bytes = std::size_t{16} << 20U;
constexpr std::size_t staging_alignment = 64;
/// ZE_COMMAND_QUEUE_FLAG_IN_ORDER, and the version of the API that has it.
constexpr ze_command_queue_flags_t in_order_flag = 2;
constexpr std::uint32_t in_order_version = ZE_MAKE_VERSION(1, 7);

bool has_in_order_lists(ze_driver_handle_t driver) {
  ze_api_version_t version = ZE_API_VERSION_1_0;
  check(loader().zeDriverGetApiVersion(driver, &version), "describe its driver");
  return static_cast<std::uint32_t>(version) >= in_order_version;
}

std::shared_ptr<void> allocate_staging(ze_context_handle_t context) {
  const ze_host_mem_alloc_desc_t request{ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
  void* memory = nullptr;
  check(loader().zeMemAllocHost(context, &request, staging_bytes, staging_alignment, &memory),
        "allocate host memory");
  return {memory, [context](void* freed) { loader().zeMemFree(context, freed); }};
}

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

Stream::Stream(ze_driver_handle_t driver, ze_context_handle_t context, ze_device_handle_t device)
    : in_order_(has_in_order_lists(driver)), staging_(allocate_staging(context)) {
  const ze_event_pool_desc_t pool{.stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
                                  .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
                                  .count = 1};
  events_ = create<ze_event_pool_handle_t>("create an event", ze_.zeEventPoolCreate, context, &pool,
                                           1, &device);
  const ze_event_desc_t event{.stype = ZE_STRUCTURE_TYPE_EVENT_DESC,
                              .signal = ZE_EVENT_SCOPE_FLAG_HOST,
                              .wait = ZE_EVENT_SCOPE_FLAG_HOST};
  drained_ = create<ze_event_handle_t>("create an event", ze_.zeEventCreate, events_.get(), &event);
  const ze_command_queue_desc_t queue{.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                      .ordinal = compute_group(device),
                                      .flags = in_order_ ? in_order_flag : 0,
                                      .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
  list_ = create<ze_command_list_handle_t>(
      "create a command list", ze_.zeCommandListCreateImmediate, context, device, &queue);
}

void Stream::write(std::byte* device, std::span<const std::byte> host) {
  guarded([&] {
    for (std::size_t done = 0; done < host.size();) {
      const std::span<std::byte> staged = stage(host.size() - done);
      std::ranges::copy(host.subspan(done, staged.size()), staged.begin());
      copy("write to a device", device + done, staged.data(), staged.size());
      done += staged.size();
    }
  });
}

void Stream::read(const std::byte* device, std::span<std::byte> host) {
  guarded([&] {
    for (std::size_t done = 0; done < host.size();) {
      const std::span<std::byte> staged = stage(host.size() - done);
      copy("read from a device", staged.data(), device + done, staged.size());
      deliveries_.push_back({staged, &host[done]});
      done += staged.size();
    }
  });
}

void Stream::finish() {
  guarded([&] {
    drain();  // Even after a failure, since memory is freed once this ends.
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  });
}

void Stream::order(std::string_view action) {
  busy_ = true;
  if (!in_order_) {
    check(ze_.zeCommandListAppendBarrier(list_.get(), nullptr, 0, nullptr), action);
  }
}

void Stream::copy(std::string_view action, std::byte* to, const std::byte* from,
                  std::size_t bytes) {
  check(ze_.zeCommandListAppendMemoryCopy(list_.get(), to, from, bytes, nullptr, 0, nullptr),
        action);
  order(action);
}

std::span<std::byte> Stream::stage(std::size_t bytes) {
  bytes = std::min(bytes, staging_bytes);
  if (staged_bytes_ + bytes > staging_bytes) {
    drain();
  }
  const std::span staged(static_cast<std::byte*>(staging_.get()) + staged_bytes_, bytes);
  staged_bytes_ += round_up(bytes, staging_alignment);
  return staged;
}

void Stream::drain() {
  constexpr std::string_view action = "finish its work";
  try {
    if (busy_) {
      check(ze_.zeCommandListAppendBarrier(list_.get(), drained_.get(), 0, nullptr), action);
      check(ze_.zeEventHostSynchronize(drained_.get(), std::numeric_limits<std::uint64_t>::max()),
            action);
      check(ze_.zeEventHostReset(drained_.get()), action);
    }
  } catch (const Error&) {
    failure_ = std::current_exception();
    throw;
  }
  for (const auto& [staged, host] : deliveries_) {
    std::ranges::copy(staged, host);
  }
  deliveries_.clear();
  staged_bytes_ = 0;
  busy_ = false;
}

}  // namespace kamerton::gpu::level_zero
