// An installable OpenCL driver that shows the CPU of the driver in $KAMERTON_TEST_ICD as a GPU. Its
// platform is "clvk" if its file's name says so. Like NVIDIA's, it exports only its way in.
// With $KAMERTON_TEST_BUSY set, the device cannot be opened.
//
// It can pose as the Adreno or the B60 that staged_gpu.h names. The Adreno has room for 192 lanes
// of any kernel, and refuses to launch more.

#include <CL/cl_icd.h>

#include <array>
#include <cstring>
#include <map>
#include <string>

#include "backends/library.h"
#include "base/environment.h"
#include "staged_gpu.h"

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

template <typename Value>
std::string bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

/// The answers in which the staged GPU differs from the CPU.
std::map<cl_device_info, std::string> pose() {
  if (staged::gpu() == "adreno") {
    return {{CL_DEVICE_VENDOR_ID, bytes_of(cl_uint{0x5143})},
            {CL_DEVICE_EXTENSIONS,
             bytes_of("cl_khr_fp16 cl_khr_subgroups cl_qcom_reqd_sub_group_size")},
            {CL_DEVICE_MAX_COMPUTE_UNITS, bytes_of(cl_uint{12})},
            {CL_DEVICE_IMAGE_MAX_BUFFER_SIZE, bytes_of(std::size_t{1} << 27U)},
            {CL_DEVICE_MAX_WORK_GROUP_SIZE, bytes_of(std::size_t{1024})},
            {CL_DEVICE_LOCAL_MEM_SIZE, bytes_of(cl_ulong{32} << 10U)}};
  }
  if (staged::gpu() == "b60") {
    return {{CL_DEVICE_VENDOR_ID, bytes_of(cl_uint{0x8086})},
            {CL_DEVICE_EXTENSIONS,
             bytes_of("cl_khr_fp16 cl_khr_subgroups cl_khr_device_uuid cl_khr_integer_dot_product "
                      "cl_intel_subgroups cl_intel_required_subgroup_size "
                      "cl_intel_subgroup_matrix_multiply_accumulate")},
            {CL_DEVICE_UUID_KHR, bytes_of(staged::arc_uuid)},
            {CL_DEVICE_SUB_GROUP_SIZES_INTEL, bytes_of(std::array<std::size_t, 2>{16, 32})},
            {CL_DEVICE_MAX_COMPUTE_UNITS, bytes_of(cl_uint{160})},
            {CL_DEVICE_MAX_WORK_GROUP_SIZE, bytes_of(std::size_t{1024})},
            {CL_DEVICE_LOCAL_MEM_SIZE, bytes_of(cl_ulong{128} << 10U)},
            {CL_DEVICE_HOST_UNIFIED_MEMORY, bytes_of(cl_bool{CL_FALSE})}};
  }
  return {};
}

constexpr std::size_t adreno_lanes = 192;

cl_int describe_kernel(cl_kernel kernel, cl_device_id device, cl_kernel_work_group_info name,
                       std::size_t room, void* target, std::size_t* size) {
  if (name == CL_KERNEL_WORK_GROUP_SIZE && staged::gpu() == "adreno") {
    return answer(&adreno_lanes, sizeof(adreno_lanes), target, size);
  }
  return real->clGetKernelWorkGroupInfo(kernel, device, name, room, target, size);
}

cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint dimensions,
              const std::size_t* offset, const std::size_t* size, const std::size_t* group,
              cl_uint waits, const cl_event* events, cl_event* event) {
  if (staged::gpu() == "adreno" && group[0] * group[1] * group[2] > adreno_lanes) {
    return CL_INVALID_WORK_GROUP_SIZE;
  }
  return real->clEnqueueNDRangeKernel(queue, kernel, dimensions, offset, size, group, waits, events,
                                      event);
}

cl_int build(cl_program program, cl_uint count, const cl_device_id* devices, const char* options,
             void (*notify)(cl_program, void*), void* data) {
  std::size_t size = 0;
  real->clGetProgramInfo(program, CL_PROGRAM_SOURCE, 0, nullptr, &size);
  std::string source(size, '\0');
  real->clGetProgramInfo(program, CL_PROGRAM_SOURCE, size, source.data(), nullptr);
  staged::keep_program(source, ".cl", options);
  const std::string all = options;
  const std::string portable = all.substr(0, all.find("-cl-intel"));
  return real->clBuildProgram(program, count, devices, portable.c_str(), notify, data);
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
  if (const auto posed = pose(); posed.contains(name)) {
    return answer(posed.at(name).data(), posed.at(name).size(), target, size);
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
    dispatch.clGetKernelWorkGroupInfo = describe_kernel;
    dispatch.clEnqueueNDRangeKernel = launch;
    dispatch.clBuildProgram = build;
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
