// An installable OpenCL driver that shows the CPU of the driver in $KAMERTON_TEST_ICD as a GPU. Its
// platform is "clvk" if its file's name says so. Like NVIDIA's, it exports only its way in.
// With $KAMERTON_TEST_BUSY set, the device cannot be opened.

#include <CL/cl_icd.h>

#include <cstring>
#include <string>

#include "backends/library.h"
#include "base/environment.h"

extern "C" const char* vendor_gpu_name();

namespace {

using kamerton::Library;

cl_platform_id real_platform = nullptr;
const cl_icd_dispatch* real = nullptr;
cl_icd_dispatch dispatch;
const cl_icd_dispatch* platform = &dispatch;

cl_int answer(const void* value, std::size_t size, void* target, std::size_t* size_out) {
  if (target != nullptr) {
    std::memcpy(target, value, size);
  }
  if (size_out != nullptr) {
    *size_out = size;
  }
  return CL_SUCCESS;
}

cl_int describe_platform(cl_platform_id /*platform*/, cl_platform_info name, std::size_t room,
                         void* target, std::size_t* size) {
  if (name == CL_PLATFORM_NAME && Library::path_at(&dispatch).ends_with("clvk.so")) {
    return answer("clvk", sizeof("clvk"), target, size);
  }
  return real->clGetPlatformInfo(real_platform, name, room, target, size);
}

cl_int list_devices(cl_platform_id /*platform*/, cl_device_type type, cl_uint room,
                    cl_device_id* devices, cl_uint* count) {
  if ((type & CL_DEVICE_TYPE_GPU) == 0) {
    return CL_DEVICE_NOT_FOUND;
  }
  const cl_int status =
      real->clGetDeviceIDs(real_platform, CL_DEVICE_TYPE_CPU, room, devices, count);
  if (status == CL_SUCCESS && devices != nullptr) {
    // A loader takes a device's functions from the device.
    *reinterpret_cast<const cl_icd_dispatch**>(*devices) = &dispatch;
  }
  return status;
}

cl_int describe_device(cl_device_id device, cl_device_info name, std::size_t room, void* target,
                       std::size_t* size) {
  if (name == CL_DEVICE_TYPE) {
    const cl_device_type type = CL_DEVICE_TYPE_GPU;
    return answer(&type, sizeof(type), target, size);
  }
  if (name == CL_DEVICE_NAME) {
    return answer(vendor_gpu_name(), std::strlen(vendor_gpu_name()) + 1, target, size);
  }
  return real->clGetDeviceInfo(device, name, room, target, size);
}

cl_int list_platforms(cl_uint /*room*/, cl_platform_id* platforms, cl_uint* count) {
  if (real == nullptr) {
    void* (*find)(const char*) = nullptr;
    if (!Library(std::string(kamerton::environment_variable("KAMERTON_TEST_ICD")))
             .find(find, "clGetExtensionFunctionAddress")) {
      return CL_PLATFORM_NOT_FOUND_KHR;
    }
    reinterpret_cast<decltype(&list_platforms)>(find("clIcdGetPlatformIDsKHR"))(1, &real_platform,
                                                                                nullptr);
    real = *reinterpret_cast<const cl_icd_dispatch**>(real_platform);
    dispatch = *real;
    // A later kind of installable driver marks itself in these two.
    dispatch.clGetPlatformIDs = list_platforms;
    dispatch.clUnloadCompiler = nullptr;
    dispatch.clGetPlatformInfo = describe_platform;
    dispatch.clGetDeviceIDs = list_devices;
    dispatch.clGetDeviceInfo = describe_device;
    if (!kamerton::environment_variable("KAMERTON_TEST_BUSY").empty()) {
      dispatch.clCreateContext = [](auto, auto, auto, auto, auto, cl_int* status) -> cl_context {
        *status = CL_DEVICE_NOT_AVAILABLE;
        return nullptr;
      };
    }
  }
  if (platforms != nullptr) {
    *platforms = reinterpret_cast<cl_platform_id>(&platform);
  }
  if (count != nullptr) {
    *count = 1;
  }
  return CL_SUCCESS;
}

}  // namespace

[[gnu::visibility("default")]] void* clGetExtensionFunctionAddress(const char* name) {
  if (std::string_view(name) == "clGetPlatformInfo") {
    return reinterpret_cast<void*>(describe_platform);
  }
  return std::string_view(name) == "clIcdGetPlatformIDsKHR"
             ? reinterpret_cast<void*>(list_platforms)
             : nullptr;
}
