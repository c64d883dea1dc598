// A Level Zero driver, for ZE_ENABLE_ALT_DRIVERS, that runs SPIR-V on the CPU device of the OpenCL
// library in $KAMERTON_TEST_OPENCL. It has no way to compile source. It poses as the Intel GPU
// that staged_gpu.h names, or else as one that suits only the portable kernels, which compile fast.
//
// It takes the liberties that the specification gives a driver. Nothing runs until the host waits,
// and commands that no barrier separates run backwards, unless $KAMERTON_TEST_IN_ORDER gives it
// in-order lists and they are asked for. Freeing memory while commands wait ends the process. It
// has only immediate lists, and copies only between its own allocations.

#include <CL/cl_ext.h>
#include <level_zero/ze_ddi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backends/library.h"
#include "base/environment.h"
#include "staged_gpu.h"

namespace {

template <typename Function>
Function* find(const char* name) {
  static const kamerton::Library library(
      std::string(kamerton::environment_variable("KAMERTON_TEST_OPENCL")));
  Function* function = nullptr;
  library.find(function, name);
  return function;
}

#define CL(name) find<decltype(name)>(#name)

constexpr ze_result_t success = ZE_RESULT_SUCCESS;

using Command = std::function<cl_int()>;

struct Runtime {
  cl_device_id device = nullptr;
  cl_context context = nullptr;
  cl_command_queue queue = nullptr;
  std::map<void*, std::size_t> buffers;
  /// The commands of the one list, in groups that barriers separate.
  std::vector<std::vector<Command>> waiting;
  bool in_order = false;
  bool after_barrier = false;
  bool event_signalled = false;
  std::optional<std::size_t> event_after;  ///< The groups that the event waits for.
};

Runtime runtime;

using Arguments = std::map<std::uint32_t, std::vector<char>>;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the API leaves these for a driver to define.
struct _ze_module_build_log_handle_t {
  std::string text;
};

struct _ze_kernel_handle_t {
  cl_kernel kernel;
  Arguments arguments;
  std::array<std::size_t, 3> group_size{};
};
// NOLINTEND(bugprone-reserved-identifier)

namespace {

ze_result_t result_of(cl_int status) {
  return status == CL_SUCCESS ? success : ZE_RESULT_ERROR_UNKNOWN;
}

void require_idle(const char* call) {
  if (!runtime.waiting.empty()) {
    std::fprintf(stderr, "%s was called while commands were waiting\n", call);
    std::abort();
  }
}

template <typename Value>
Value query(cl_device_info name) {
  Value value{};
  CL(clGetDeviceInfo)(runtime.device, name, sizeof(value), &value, nullptr);
  return value;
}

bool has_xmx() {
  return staged::gpu() == "a770" || staged::gpu() == "b60";
}

using Text = std::array<char, ZE_MAX_DEVICE_NAME>;

/// For the objects of which there is only one, and which hold nothing.
template <typename Handle>
ze_result_t give(Handle* handle) {
  *handle = reinterpret_cast<Handle>(&runtime);
  return success;
}

/// Answers a request for a list with one item, which `fill` describes.
template <typename Item, typename Fill>
ze_result_t list_one(std::uint32_t* count, Item* items, Fill fill) {
  *count = 1;
  if (items != nullptr) {
    fill(items);
  }
  return success;
}

ze_result_t initialise(ze_init_flags_t /*flags*/) {
  if (runtime.queue != nullptr) {
    return success;
  }
  cl_platform_id platform = nullptr;
  if (CL(clGetPlatformIDs) == nullptr ||
      CL(clGetPlatformIDs)(1, &platform, nullptr) != CL_SUCCESS ||
      CL(clGetDeviceIDs)(platform, CL_DEVICE_TYPE_CPU, 1, &runtime.device, nullptr) != CL_SUCCESS) {
    return ZE_RESULT_ERROR_UNINITIALIZED;
  }
  cl_int status = CL_SUCCESS;
  runtime.context = CL(clCreateContext)(nullptr, 1, &runtime.device, nullptr, nullptr, &status);
  runtime.queue =
      CL(clCreateCommandQueueWithProperties)(runtime.context, runtime.device, nullptr, &status);
  return result_of(status);
}

ze_result_t describe_device(ze_device_handle_t /*device*/, ze_device_properties_t* properties) {
  properties->type = ZE_DEVICE_TYPE_GPU;
  properties->vendorId = 0x8086;
  // Release 22 of the compiler knows no later Arc than the A770.
  properties->deviceId = has_xmx() ? 0x56a0 : 0x9a49;
  std::ranges::copy(staged::arc_uuid, properties->uuid.id);
  properties->maxMemAllocSize = query<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  properties->numSlices = properties->numSubslicesPerSlice = 1;
  properties->numEUsPerSubslice = query<cl_uint>(CL_DEVICE_MAX_COMPUTE_UNITS);
  std::ranges::copy(query<Text>(CL_DEVICE_NAME), properties->name);
  return success;
}

ze_result_t describe_compute(ze_device_handle_t /*device*/,
                             ze_device_compute_properties_t* properties) {
  properties->maxTotalGroupSize = 512;
  properties->maxSharedLocalMemory = query<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE);
  std::vector sizes{8, 16, 32};
  std::erase(sizes, staged::gpu().empty() ? 16 : staged::gpu() == "b60" ? 8 : 0);
  properties->numSubGroupSizes = sizes.size();
  std::ranges::copy(sizes, properties->subGroupSizes);
  return success;
}

ze_result_t describe_modules(ze_device_handle_t /*device*/,
                             ze_device_module_properties_t* properties) {
  properties->flags =
      staged::gpu().empty() ? 0 : ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_DP4A;
  // Intel's extension for dot products: its flags follow the usual head.
  auto* extension = static_cast<std::uint32_t*>(properties->pNext);
  if (extension != nullptr && extension[0] == 0x00030013 && has_xmx()) {
    extension[sizeof(ze_base_properties_t) / sizeof(*extension)] = 3;
  }
  return success;
}

/// Optimising takes most of the time on Intel's runtime, which needs it only for subgroups.
const char* options_for(std::string_view bytes) {
  const bool is_intels = std::strstr(query<Text>(CL_DEVICE_VERSION).data(), "PoCL") == nullptr;
  return is_intels && bytes.find("Subgroup") == std::string_view::npos ? "-cl-opt-disable" : "";
}

ze_result_t create_module(ze_context_handle_t /*context*/, ze_device_handle_t /*device*/,
                          const ze_module_desc_t* request, ze_module_handle_t* module,
                          ze_module_build_log_handle_t* log) {
  const std::uint8_t* bytes = request->pInputModule;
  const std::string_view contents(reinterpret_cast<const char*>(bytes), request->inputSize);
  staged::keep_program(contents, ".spv", request->pBuildFlags);
  cl_int status = CL_SUCCESS;
  cl_program program =
      request->format == ZE_MODULE_FORMAT_IL_SPIRV
          ? CL(clCreateProgramWithIL)(runtime.context, bytes, request->inputSize, &status)
          : CL(clCreateProgramWithBinary)(runtime.context, 1, &runtime.device, &request->inputSize,
                                          &bytes, nullptr, &status);
  std::array<char, 1U << 16U> text{};
  if (status == CL_SUCCESS) {
    status =
        CL(clBuildProgram)(program, 1, &runtime.device, options_for(contents), nullptr, nullptr);
    CL(clGetProgramBuildInfo)
    (program, runtime.device, CL_PROGRAM_BUILD_LOG, text.size(), text.data(), nullptr);
  }
  *log = new _ze_module_build_log_handle_t{text.data()};
  *module = reinterpret_cast<ze_module_handle_t>(program);
  return status == CL_SUCCESS ? success : ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
}

ze_result_t get_binary(ze_module_handle_t module, std::size_t* size, std::uint8_t* binary) {
  const auto get = [&](cl_program_info name, auto* value) {
    return result_of(CL(clGetProgramInfo)(reinterpret_cast<cl_program>(module), name,
                                          sizeof(*value), static_cast<void*>(value), nullptr));
  };
  return binary == nullptr ? get(CL_PROGRAM_BINARY_SIZES, size) : get(CL_PROGRAM_BINARIES, &binary);
}

ze_result_t describe_kernel(ze_kernel_handle_t kernel, ze_kernel_properties_t* properties) {
  std::array<std::size_t, 3> size{};
  const cl_int status =
      CL(clGetKernelWorkGroupInfo)(kernel->kernel, runtime.device,
                                   CL_KERNEL_COMPILE_WORK_GROUP_SIZE, sizeof(size), &size, nullptr);
  properties->requiredGroupSizeX = size[0];
  properties->requiredGroupSizeY = size[1];
  properties->requiredGroupSizeZ = size[2];
  return result_of(status);
}

cl_int set_argument(cl_kernel kernel, std::uint32_t index, const std::vector<char>& bytes) {
  if (void* address = nullptr; bytes.size() == sizeof(address)) {
    std::memcpy(static_cast<void*>(&address), bytes.data(), sizeof(address));
    if (runtime.buffers.contains(address)) {
      return CL(clSetKernelArgSVMPointer)(kernel, index, address);
    }
  }
  return CL(clSetKernelArg)(kernel, index, bytes.size(), bytes.data());
}

bool offers_in_order() {
  return !kamerton::environment_variable("KAMERTON_TEST_IN_ORDER").empty();
}

ze_result_t allocate(std::size_t bytes, std::size_t alignment, void** memory) {
  *memory = CL(clSVMAlloc)(runtime.context, CL_MEM_READ_WRITE, bytes, alignment);
  if (*memory == nullptr) {
    return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
  }
  runtime.buffers[*memory] = bytes;
  return success;
}

bool is_allocated(const void* start, std::size_t bytes) {
  const auto* first = static_cast<const char*>(start);
  return std::ranges::any_of(runtime.buffers, [&](const auto& buffer) {
    const auto* begin = static_cast<const char*>(buffer.first);
    return begin <= first && first + bytes <= begin + buffer.second;
  });
}

ze_result_t append(Command command) {
  if (std::exchange(runtime.after_barrier, false) || runtime.in_order || runtime.waiting.empty()) {
    runtime.waiting.emplace_back();
  }
  runtime.waiting.back().push_back(std::move(command));
  return success;
}

ze_result_t append_barrier(ze_command_list_handle_t /*list*/, ze_event_handle_t signal,
                           std::uint32_t /*waits*/, ze_event_handle_t* /*events*/) {
  runtime.after_barrier = true;
  if (signal != nullptr) {
    runtime.event_after = runtime.waiting.size();
  }
  // An in-order list needs one only to signal.
  return runtime.in_order && signal == nullptr ? ZE_RESULT_ERROR_INVALID_ARGUMENT : success;
}

/// The launch keeps the arguments that the kernel has now.
ze_result_t append_launch(ze_command_list_handle_t /*list*/, ze_kernel_handle_t kernel,
                          const ze_group_count_t* groups, ze_event_handle_t /*signal*/,
                          std::uint32_t /*waits*/, ze_event_handle_t* /*events*/) {
  const auto& [x, y, z] = kernel->group_size;
  const std::array size{groups->groupCountX * x, groups->groupCountY * y, groups->groupCountZ * z};
  return append([size, held = *kernel] {
    for (const auto& [index, bytes] : held.arguments) {
      if (const cl_int status = set_argument(held.kernel, index, bytes); status != CL_SUCCESS) {
        return status;
      }
    }
    return CL(clEnqueueNDRangeKernel)(runtime.queue, held.kernel, size.size(), nullptr, size.data(),
                                      held.group_size.data(), 0, nullptr, nullptr);
  });
}

ze_result_t synchronize(ze_event_handle_t /*event*/, std::uint64_t /*timeout*/) {
  if (std::exchange(runtime.event_signalled, true)) {
    return success;
  }
  // It would never come, or would come before the last commands.
  if (std::exchange(runtime.event_after, std::nullopt) != runtime.waiting.size()) {
    return ZE_RESULT_NOT_READY;
  }
  bool failed = false;
  for (const std::vector<Command>& commands : std::exchange(runtime.waiting, {})) {
    std::ranges::for_each(commands.rbegin(), commands.rend(), [&](const Command& command) {
      failed = failed || command() != CL_SUCCESS;
    });
  }
  return CL(clFinish)(runtime.queue) != CL_SUCCESS || failed ? ZE_RESULT_ERROR_DEVICE_LOST
                                                             : success;
}

constexpr auto nothing_to_do = [](auto /*object*/) { return success; };
constexpr auto destroy = [](auto* object) {
  delete object;
  return success;
};

}  // namespace

ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t /*version*/, ze_global_dditable_t* table) {
  table->pfnInit = initialise;
  return success;
}

ze_result_t zeGetDriverProcAddrTable(ze_api_version_t /*version*/, ze_driver_dditable_t* table) {
  table->pfnGet = [](auto* count, auto* drivers) {
    return list_one(count, drivers, give<ze_driver_handle_t>);
  };
  table->pfnGetApiVersion = [](auto, auto* version) {
    *version = static_cast<ze_api_version_t>(ZE_MAKE_VERSION(1, offers_in_order() ? 7 : 3));
    return success;
  };
  table->pfnGetProperties = [](auto, auto* properties) {
    properties->driverVersion = std::hash<std::string>()(query<Text>(CL_DRIVER_VERSION).data());
    return success;
  };
  return success;
}

ze_result_t zeGetDeviceProcAddrTable(ze_api_version_t /*version*/, ze_device_dditable_t* table) {
  table->pfnGet = [](auto, auto* count, auto* devices) {
    return list_one(count, devices, give<ze_device_handle_t>);
  };
  table->pfnGetProperties = describe_device;
  table->pfnGetComputeProperties = describe_compute;
  table->pfnGetModuleProperties = describe_modules;
  table->pfnGetMemoryProperties = [](auto, auto* count, auto* memories) {
    return list_one(count, memories, [](auto* memory) {
      memory->totalSize = query<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE);
    });
  };
  table->pfnGetCommandQueueGroupProperties = [](auto, auto* count, auto* groups) {
    return list_one(count, groups, [](auto* group) {
      group->flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
    });
  };
  return success;
}

ze_result_t zeGetContextProcAddrTable(ze_api_version_t /*version*/, ze_context_dditable_t* table) {
  table->pfnCreate = [](auto, auto, auto* context) { return give(context); };
  table->pfnDestroy = nothing_to_do;
  return success;
}

ze_result_t zeGetMemProcAddrTable(ze_api_version_t /*version*/, ze_mem_dditable_t* table) {
  table->pfnAllocDevice = [](auto, auto, std::size_t bytes, auto alignment, auto, void** memory) {
    return allocate(bytes, alignment, memory);
  };
  table->pfnAllocHost = [](auto, auto, std::size_t bytes, auto alignment, void** memory) {
    return allocate(bytes, alignment, memory);
  };
  table->pfnFree = [](auto, void* memory) {
    require_idle("zeMemFree");
    runtime.buffers.erase(memory);
    CL(clSVMFree)(runtime.context, memory);
    return success;
  };
  return success;
}

ze_result_t zeGetModuleProcAddrTable(ze_api_version_t /*version*/, ze_module_dditable_t* table) {
  table->pfnCreate = create_module;
  table->pfnGetNativeBinary = get_binary;
  table->pfnDestroy = [](auto module) {
    return result_of(CL(clReleaseProgram)(reinterpret_cast<cl_program>(module)));
  };
  return success;
}

ze_result_t zeGetModuleBuildLogProcAddrTable(ze_api_version_t /*version*/,
                                             ze_module_build_log_dditable_t* table) {
  table->pfnGetString = [](auto log, std::size_t* size, char* text) {
    *size = log->text.size() + 1;
    if (text != nullptr) {
      std::memcpy(text, log->text.c_str(), *size);
    }
    return success;
  };
  table->pfnDestroy = destroy;
  return success;
}

ze_result_t zeGetKernelProcAddrTable(ze_api_version_t /*version*/, ze_kernel_dditable_t* table) {
  table->pfnCreate = [](auto module, auto* request, auto* kernel) {
    cl_kernel created =
        CL(clCreateKernel)(reinterpret_cast<cl_program>(module), request->pKernelName, nullptr);
    *kernel = created != nullptr ? new _ze_kernel_handle_t{created} : nullptr;
    return created != nullptr ? success : ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
  };
  table->pfnGetProperties = describe_kernel;
  table->pfnSetGroupSize = [](auto kernel, auto x, auto y, auto z) {
    kernel->group_size = {x, y, z};
    return success;
  };
  table->pfnSetArgumentValue = [](auto kernel, auto index, std::size_t size, const void* value) {
    std::vector<char>& bytes = kernel->arguments[index];
    bytes.assign(size, 0);
    if (value != nullptr) {
      std::memcpy(bytes.data(), value, size);
    }
    return success;
  };
  table->pfnDestroy = [](auto kernel) {
    require_idle("zeKernelDestroy");
    CL(clReleaseKernel)(kernel->kernel);
    return destroy(kernel);
  };
  return success;
}

ze_result_t zeGetCommandListProcAddrTable(ze_api_version_t /*version*/,
                                          ze_command_list_dditable_t* table) {
  table->pfnCreateImmediate = [](auto, auto, auto* request, auto* list) {
    runtime.in_order = (request->flags & 2U) != 0;
    return runtime.in_order == offers_in_order() ? give(list) : ZE_RESULT_ERROR_INVALID_ENUMERATION;
  };
  table->pfnAppendLaunchKernel = append_launch;
  table->pfnAppendMemoryCopy = [](auto, void* to, const void* from, auto bytes, auto...) {
    if (!is_allocated(to, bytes) || !is_allocated(from, bytes)) {
      return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    }
    return append([=] {
      return CL(clEnqueueSVMMemcpy)(runtime.queue, CL_FALSE, to, from, bytes, 0, nullptr, nullptr);
    });
  };
  table->pfnAppendMemoryFill = [](auto, void* to, const void* pattern, auto size, auto bytes,
                                  auto...) {
    return append([=, held = std::string(static_cast<const char*>(pattern), size)] {
      return CL(clEnqueueSVMMemFill)(runtime.queue, to, held.data(), size, bytes, 0, nullptr,
                                     nullptr);
    });
  };
  table->pfnAppendBarrier = append_barrier;
  table->pfnDestroy = nothing_to_do;
  return success;
}

ze_result_t zeGetEventPoolProcAddrTable(ze_api_version_t /*version*/,
                                        ze_event_pool_dditable_t* table) {
  table->pfnCreate = [](auto, auto, auto, auto, auto* pool) { return give(pool); };
  table->pfnDestroy = nothing_to_do;
  return success;
}

ze_result_t zeGetEventProcAddrTable(ze_api_version_t /*version*/, ze_event_dditable_t* table) {
  table->pfnCreate = [](auto, auto, auto* event) { return give(event); };
  table->pfnHostSynchronize = synchronize;
  table->pfnHostReset = [](auto) {
    runtime.event_signalled = false;
    return success;
  };
  table->pfnDestroy = nothing_to_do;
  return success;
}
