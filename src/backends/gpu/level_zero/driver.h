#pragma once

#include <level_zero/ze_api.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace kamerton::gpu::level_zero {

#define KAMERTON_LEVEL_ZERO_FUNCTIONS(X)    \
  X(zeCommandListAppendBarrier)             \
  X(zeCommandListAppendLaunchKernel)        \
  X(zeCommandListAppendMemoryCopy)          \
  X(zeCommandListAppendMemoryFill)          \
  X(zeCommandListCreateImmediate)           \
  X(zeCommandListDestroy)                   \
  X(zeContextCreate)                        \
  X(zeContextDestroy)                       \
  X(zeDeviceGet)                            \
  X(zeDeviceGetCommandQueueGroupProperties) \
  X(zeDeviceGetComputeProperties)           \
  X(zeDeviceGetMemoryProperties)            \
  X(zeDeviceGetModuleProperties)            \
  X(zeDeviceGetProperties)                  \
  X(zeDriverGet)                            \
  X(zeDriverGetApiVersion)                  \
  X(zeDriverGetProperties)                  \
  X(zeEventCreate)                          \
  X(zeEventDestroy)                         \
  X(zeEventHostReset)                       \
  X(zeEventHostSynchronize)                 \
  X(zeEventPoolCreate)                      \
  X(zeEventPoolDestroy)                     \
  X(zeInit)                                 \
  X(zeKernelCreate)                         \
  X(zeKernelDestroy)                        \
  X(zeKernelGetProperties)                  \
  X(zeKernelSetArgumentValue)               \
  X(zeKernelSetGroupSize)                   \
  X(zeMemAllocDevice)                       \
  X(zeMemAllocHost)                         \
  X(zeMemFree)                              \
  X(zeModuleBuildLogDestroy)                \
  X(zeModuleBuildLogGetString)              \
  X(zeModuleCreate)                         \
  X(zeModuleDestroy)                        \
  X(zeModuleGetNativeBinary)

/// Level Zero's loader, opened at run time and initialised.
struct Loader {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define KAMERTON_DECLARE(name) decltype(&::name) name = nullptr;
  KAMERTON_LEVEL_ZERO_FUNCTIONS(KAMERTON_DECLARE)
#undef KAMERTON_DECLARE

  std::string path;  ///< The file that is really mapped.
};

/// Throws DeviceError, with the remedy, if it is absent or finds no driver with a GPU.
const Loader& loader();

/// Throws ResourceError if memory ran out, and DeviceError for any other failure to do `action`.
void check(ze_result_t result, std::string_view action);

struct Destroy {
  void operator()(ze_context_handle_t context) const { loader().zeContextDestroy(context); }
  void operator()(ze_event_pool_handle_t pool) const { loader().zeEventPoolDestroy(pool); }
  void operator()(ze_event_handle_t event) const { loader().zeEventDestroy(event); }
  void operator()(ze_command_list_handle_t list) const { loader().zeCommandListDestroy(list); }
  void operator()(ze_module_build_log_handle_t log) const { loader().zeModuleBuildLogDestroy(log); }
  void operator()(ze_module_handle_t module) const { loader().zeModuleDestroy(module); }
  void operator()(ze_kernel_handle_t kernel) const { loader().zeKernelDestroy(kernel); }
};

template <typename Object>
using Owned = std::unique_ptr<std::remove_pointer_t<Object>, Destroy>;

/// Calls a function whose last argument receives a new object.
template <typename Object, typename Function, typename... Arguments>
Owned<Object> create(std::string_view action, Function function, Arguments... arguments) {
  Object object = nullptr;
  check(function(arguments..., &object), action);
  return Owned<Object>(object);
}

/// Calls a function whose last arguments are a count and an array. Each item starts as `blank`.
template <typename Item, typename Function, typename... Arguments>
std::vector<Item> list(Item blank, Function function, Arguments... arguments) {
  std::uint32_t count = 0;
  check(function(arguments..., &count, nullptr), "describe its devices");
  std::vector<Item> items(count, blank);
  check(function(arguments..., &count, items.data()), "describe its devices");
  return items;
}

}  // namespace kamerton::gpu::level_zero
