#include "backends/opencl/cl/driver.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "backends/library.h"
#include "base/error.h"

namespace kamerton::opencl::cl {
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

Driver open_driver(const std::string& name) {
  const Library library(name, RTLD_NOW);
  if (const std::string_view failure = library.failure(); !failure.empty()) {
    throw DeviceError("{}", failure.substr(failure.starts_with(name + ": ") ? name.size() + 2 : 0));
  }
  Driver opened;
#define KAMERTON_FIND(function)                    \
  if (!library.find(opened.function, #function)) { \
    throw DeviceError("it lacks {}", #function);   \
  }
  KAMERTON_OPENCL_FUNCTIONS(KAMERTON_FIND)
#undef KAMERTON_FIND
  opened.path = library.path_of("clFinish");

  // GPUs get the lowest numbers, whichever platform lists them.
  const auto platforms = list<cl_platform_id>(opened.clGetPlatformIDs);
  for (const cl_device_type type : {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_CPU}) {
    for (cl_platform_id platform : platforms) {
      for (cl_device_id device : list<cl_device_id>(opened.clGetDeviceIDs, platform, type)) {
        if (std::ranges::count(opened.devices, device) == 0) {
          opened.devices.push_back(device);
        }
      }
    }
  }
  if (opened.devices.empty()) {
    throw DeviceError("it finds no {}", platforms.empty() ? "driver" : "device");
  }
  return opened;
}

Driver find_driver() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing in Kamerton changes the environment.
  const char* named = std::getenv("KAMERTON_OPENCL_LIBRARY");
  using Names = std::vector<std::string>;
  std::vector<std::string> faults;
  for (const std::string& name : named != nullptr && *named != '\0'
                                     ? Names{named}
                                     : Names{"libOpenCL.so.1", "libOpenCL.so"}) {
    try {
      return open_driver(name);
    } catch (const DeviceError& error) {
      faults.push_back(fmt::format("{}: {}", name, error.what()));
    }
  }
  throw DeviceError(
      "{}; install ocl-icd-libopencl1 and the device's OpenCL driver, or name the driver's library "
      "in KAMERTON_OPENCL_LIBRARY",
      fmt::join(faults, "; "));
}

}  // namespace

const Driver& driver() {
  static const Driver found = find_driver();
  return found;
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

}  // namespace kamerton::opencl::cl
