// A Level Zero driver, for ZE_ENABLE_ALT_DRIVERS, that runs SPIR-V on the CPU device of the OpenCL
// library in $KAMERTON_TEST_OPENCL. It has no way to compile source. It poses as an Iris Xe.
//
// With $KAMERTON_TEST_XMX set to dg2 or pvc, it poses as an Arc with that chip's matrix engine. It
// keeps each module in $KAMERTON_TEST_SPIRV_FOLDER, if that is set, for a compiler to judge.
//
// It takes the liberties that the specification gives a driver. Nothing runs until the host waits,
// and commands that no barrier separates run backwards. Freeing memory, or resetting a list, while
// commands wait ends the process.

#include <CL/cl_ext.h>
#include <level_zero/ze_ddi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "backends/library.h"
#include "base/environment.h"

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

struct Runtime {
  cl_device_id device = nullptr;
  cl_context context = nullptr;
  cl_command_queue queue = nullptr;
  std::set<void*> buffers;
  std::vector<ze_command_list_handle_t> waiting;
};

Runtime runtime;

using Command = std::function<cl_int()>;
using Arguments = std::map<std::uint32_t, std::vector<char>>;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the API leaves these for a driver to define.
struct _ze_command_list_handle_t {
  std::vector<std::vector<Command>> between_barriers{1};
  bool closed = false;
};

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

std::string_view xmx_chip() {
  return kamerton::environment_variable("KAMERTON_TEST_XMX");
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
  // Release 22 of the compiler cannot read its own OpenCL C 3.0 header for pvc.
  properties->deviceId = xmx_chip().empty() ? 0x9a49 : 0x56a0;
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
  const auto sizes = xmx_chip() == "pvc" ? std::vector{16, 32} : std::vector{8, 16, 32};
  properties->numSubGroupSizes = sizes.size();
  std::ranges::copy(sizes, properties->subGroupSizes);
  return success;
}

ze_result_t describe_modules(ze_device_handle_t /*device*/,
                             ze_device_module_properties_t* properties) {
  properties->flags = ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_DP4A;
  // Intel's extension for dot products: its flags follow the usual head.
  auto* extension = static_cast<std::uint32_t*>(properties->pNext);
  if (extension != nullptr && extension[0] == 0x00030013 && !xmx_chip().empty()) {
    extension[sizeof(ze_base_properties_t) / sizeof(*extension)] = 3;
  }
  return success;
}

void keep_module(std::string_view bytes) {
  const std::string folder(kamerton::environment_variable("KAMERTON_TEST_SPIRV_FOLDER"));
  if (!folder.empty()) {
    std::ofstream(folder + "/" + std::to_string(std::hash<std::string_view>()(bytes)) + ".spv")
        << bytes;
  }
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
  keep_module(contents);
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

ze_result_t append(ze_command_list_handle_t list, Command command) {
  if (list->closed) {
    return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  }
  list->between_barriers.back().push_back(std::move(command));
  return success;
}

/// The launch keeps the arguments that the kernel has now.
ze_result_t append_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                          const ze_group_count_t* groups, ze_event_handle_t /*signal*/,
                          std::uint32_t /*waits*/, ze_event_handle_t* /*events*/) {
  const auto& [x, y, z] = kernel->group_size;
  const std::array size{groups->groupCountX * x, groups->groupCountY * y, groups->groupCountZ * z};
  return append(list, [size, held = *kernel] {
    for (const auto& [index, bytes] : held.arguments) {
      if (const cl_int status = set_argument(held.kernel, index, bytes); status != CL_SUCCESS) {
        return status;
      }
    }
    return CL(clEnqueueNDRangeKernel)(runtime.queue, held.kernel, size.size(), nullptr, size.data(),
                                      held.group_size.data(), 0, nullptr, nullptr);
  });
}

ze_result_t synchronize(ze_command_queue_handle_t /*queue*/, std::uint64_t /*timeout*/) {
  bool failed = false;
  for (ze_command_list_handle_t list : std::exchange(runtime.waiting, {})) {
    for (const std::vector<Command>& commands : list->between_barriers) {
      std::ranges::for_each(commands.rbegin(), commands.rend(), [&](const Command& command) {
        failed = failed || command() != CL_SUCCESS;
      });
    }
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
    *memory = CL(clSVMAlloc)(runtime.context, CL_MEM_READ_WRITE, bytes, alignment);
    if (*memory == nullptr) {
      return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    }
    runtime.buffers.insert(*memory);
    return success;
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
  table->pfnCreate = [](auto, auto, auto, auto* list) {
    *list = new _ze_command_list_handle_t;
    return success;
  };
  table->pfnAppendLaunchKernel = append_launch;
  table->pfnAppendMemoryCopy = [](auto list, void* to, const void* from, auto bytes, auto...) {
    return append(list, [=] {
      return CL(clEnqueueSVMMemcpy)(runtime.queue, CL_FALSE, to, from, bytes, 0, nullptr, nullptr);
    });
  };
  table->pfnAppendMemoryFill = [](auto list, void* to, const void* pattern, auto size, auto bytes,
                                  auto...) {
    return append(list, [=, held = std::string(static_cast<const char*>(pattern), size)] {
      return CL(clEnqueueSVMMemFill)(runtime.queue, to, held.data(), size, bytes, 0, nullptr,
                                     nullptr);
    });
  };
  table->pfnAppendBarrier = [](auto list, auto...) {
    list->between_barriers.emplace_back();
    return success;
  };
  table->pfnClose = [](auto list) {
    list->closed = true;
    return success;
  };
  table->pfnReset = [](auto list) {
    require_idle("zeCommandListReset");
    *list = {};
    return success;
  };
  table->pfnDestroy = destroy;
  return success;
}

ze_result_t zeGetCommandQueueProcAddrTable(ze_api_version_t /*version*/,
                                           ze_command_queue_dditable_t* table) {
  table->pfnCreate = [](auto, auto, auto, auto* queue) { return give(queue); };
  table->pfnExecuteCommandLists = [](auto, std::uint32_t count, auto* lists, auto) {
    if (!std::all_of(lists, lists + count, [](auto list) { return list->closed; })) {
      return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    }
    runtime.waiting.insert(runtime.waiting.end(), lists, lists + count);
    return success;
  };
  table->pfnSynchronize = synchronize;
  table->pfnDestroy = nothing_to_do;
  return success;
}
