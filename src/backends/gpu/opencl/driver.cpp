#include "backends/gpu/opencl/driver.h"

#include <CL/cl_icd.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>

#include "backends/gpu/opencl/search.h"
#include "base/error.h"
#include "base/log.h"

namespace kamerton::gpu::opencl {
namespace {

/// What `clGetPlatformIDs` or `clGetDeviceIDs` lists. Both report an empty list as a failure.
template <typename Item, typename Function, typename... Arguments>
std::vector<Item> list(Function function, Arguments... arguments) {
  cl_uint count = 0;
  if (function(arguments..., 0, nullptr, &count) != CL_SUCCESS || count == 0) {
    return {};
  }
  std::vector<Item> items(count);
  check(function(arguments..., count, items.data(), nullptr), "list its devices");
  return items;
}

/// Every object of an installable driver starts with the address of that driver's functions.
const cl_icd_dispatch* dispatch_of(cl_platform_id platform) {
  return *reinterpret_cast<const cl_icd_dispatch* const*>(platform);
}

/// Does a loader's work, for a driver that exports nothing but its way in.
void bind_installable(const Library& library, Driver& opened) {
  void* (*find_extension)(const char*) = nullptr;
  decltype(&::clGetPlatformIDs) list_platforms = nullptr;
  if (!library.find(list_platforms, "clIcdGetPlatformIDsKHR") &&
      library.find(find_extension, "clGetExtensionFunctionAddress")) {
    list_platforms =
        reinterpret_cast<decltype(list_platforms)>(find_extension("clIcdGetPlatformIDsKHR"));
  }
  if (list_platforms == nullptr) {
    return;
  }
  const auto platforms = list<cl_platform_id>(list_platforms);
  if (platforms.empty()) {
    throw DeviceError("it finds no device");
  }
  const cl_icd_dispatch* dispatch = dispatch_of(platforms.front());
#define KAMERTON_COPY(function) opened.function = dispatch->function;
  KAMERTON_OPENCL_FUNCTIONS(KAMERTON_COPY)
#undef KAMERTON_COPY
  opened.clGetPlatformIDs = list_platforms;
}

Driver bind(const Library& library) {
  Driver opened;
  bool complete = true;
#define KAMERTON_FIND(function) complete = library.find(opened.function, #function) && complete;
  KAMERTON_OPENCL_FUNCTIONS(KAMERTON_FIND)
#undef KAMERTON_FIND
  if (!complete) {
    bind_installable(library, opened);
  }
#define KAMERTON_REQUIRE(function)               \
  if (opened.function == nullptr) {              \
    throw DeviceError("it lacks {}", #function); \
  }
  KAMERTON_OPENCL_FUNCTIONS(KAMERTON_REQUIRE)
#undef KAMERTON_REQUIRE
  opened.path = Library::path_at(reinterpret_cast<void*>(opened.clGetPlatformIDs));
  return opened;
}

Driver open_driver(const Location& location) {
  Driver opened = bind(location.open());
  // GPUs get the lowest numbers, whichever platform lists them.
  const auto platforms = list<cl_platform_id>(opened.clGetPlatformIDs);
  for (const cl_device_type type : {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_CPU}) {
    for (cl_platform_id platform : platforms) {
      for (cl_device_id device : list<cl_device_id>(opened.clGetDeviceIDs, platform, type)) {
        if (std::ranges::count(opened.devices, device, &Driver::Device::id) == 0) {
          opened.devices.push_back({device, platform, type == CL_DEVICE_TYPE_GPU});
        }
      }
    }
  }
  if (opened.devices.empty()) {
    throw DeviceError("it finds no {}", platforms.empty() ? "driver" : "device");
  }
  return opened;
}

/// Why the search should go on past a driver, or nothing.
std::string_view shortcoming(const Driver& opened) {
  if (!opened.devices.front().is_gpu) {
    return "it finds no GPU";
  }
  const auto is_native_gpu = [&](const Driver::Device& device) {
    return device.is_gpu &&
           query_text(opened.clGetPlatformInfo, device.platform, CL_PLATFORM_NAME) != "clvk";
  };
  return std::ranges::any_of(opened.devices, is_native_gpu)
             ? ""
             : "it finds only clvk, which goes by way of Vulkan";
}

Driver find_driver() {
  std::optional<Driver> best;
  std::vector<std::string> attempts;
  for (const Location& location : search_order()) {
    try {
      Driver opened = open_driver(location);
      const std::string_view lack = shortcoming(opened);
      attempts.push_back(
          fmt::format("{}: {}", location.describe(), lack.empty() ? "it finds a GPU" : lack));
      if (!best || lack.empty()) {
        best = std::move(opened);
      }
      if (lack.empty()) {
        break;
      }
    } catch (const DeviceError& error) {
      attempts.push_back(fmt::format("{}: {}", location.describe(), error.what()));
    }
  }
  for (const std::string& attempt : attempts) {
    log::debug("looking for OpenCL in {}", attempt);
  }
  if (!best) {
    throw DeviceError("{}; {}", fmt::join(attempts, "; "), search_remedy());
  }
  best->attempts = std::move(attempts);
  return std::move(*best);
}

}  // namespace

const Driver& driver() {
  static const Driver found = find_driver();
  return found;
}

std::string vendor_path(cl_platform_id platform) {
  const bool installable =
      query_text(driver().clGetPlatformInfo, platform, CL_PLATFORM_EXTENSIONS).find("cl_khr_icd") !=
      std::string::npos;
  const cl_icd_dispatch* dispatch = installable ? dispatch_of(platform) : nullptr;
  return dispatch != nullptr ? Library::path_at(reinterpret_cast<void*>(dispatch->clGetDeviceIDs))
                             : "";
}

void check(cl_int status, std::string_view action) {
  if (status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_HOST_MEMORY) {
    throw ResourceError("OpenCL has too little memory to {}; lower -c, -ub or -ngl", action);
  }
  if (status != CL_SUCCESS) {
    throw DeviceError("OpenCL failed to {} (error {}); see `kamerton doctor`, or use another -dev",
                      action, status);
  }
}

}  // namespace kamerton::gpu::opencl
