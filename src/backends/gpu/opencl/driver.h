#pragma once

#include <CL/cl.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace kamerton::gpu::opencl {

#define KAMERTON_OPENCL_FUNCTIONS(X) \
  X(clBuildProgram)                  \
  X(clCreateBuffer)                  \
  X(clCreateCommandQueue)            \
  X(clCreateContext)                 \
  X(clCreateImage)                   \
  X(clCreateKernel)                  \
  X(clCreateProgramWithBinary)       \
  X(clCreateProgramWithSource)       \
  X(clEnqueueCopyBuffer)             \
  X(clEnqueueFillBuffer)             \
  X(clEnqueueNDRangeKernel)          \
  X(clEnqueueReadBuffer)             \
  X(clEnqueueWriteBuffer)            \
  X(clFinish)                        \
  X(clFlush)                         \
  X(clGetDeviceIDs)                  \
  X(clGetDeviceInfo)                 \
  X(clGetKernelWorkGroupInfo)        \
  X(clGetPlatformIDs)                \
  X(clGetPlatformInfo)               \
  X(clGetProgramBuildInfo)           \
  X(clGetProgramInfo)                \
  X(clReleaseCommandQueue)           \
  X(clReleaseContext)                \
  X(clReleaseKernel)                 \
  X(clReleaseMemObject)              \
  X(clReleaseProgram)                \
  X(clSetKernelArg)

/// The OpenCL library. It is opened at run time, so the module needs none to be built or loaded.
struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define KAMERTON_DECLARE(name) decltype(&::name) name = nullptr;
  KAMERTON_OPENCL_FUNCTIONS(KAMERTON_DECLARE)
#undef KAMERTON_DECLARE

  struct Device {
    cl_device_id id;
    cl_platform_id platform;
    bool is_gpu;
  };

  std::string path;                   ///< The file that is really mapped.
  std::vector<Device> devices;        ///< At least one, and GPUs first.
  std::vector<std::string> attempts;  ///< Each library that was tried, and what came of it.
};

/// The first of `search_order` that has a GPU, or else any device. Throws DeviceError, with each
/// attempt's fault, if none has.
const Driver& driver();

/// The vendor's file that serves a platform, behind any loader. Empty if it is not known.
std::string vendor_path(cl_platform_id platform);

/// Throws ResourceError if memory ran out, and DeviceError for any other failure to do `action`.
void check(cl_int status, std::string_view action);

struct Release {
  void operator()(cl_context context) const { driver().clReleaseContext(context); }
  void operator()(cl_command_queue queue) const { driver().clReleaseCommandQueue(queue); }
  void operator()(cl_program program) const { driver().clReleaseProgram(program); }
  void operator()(cl_kernel kernel) const { driver().clReleaseKernel(kernel); }
  void operator()(cl_mem memory) const { driver().clReleaseMemObject(memory); }
};

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

/// Calls one of the driver's `clCreate` functions, whose last argument is the status.
template <typename Function, typename... Arguments>
auto create(std::string_view action, Function function, Arguments... arguments) {
  cl_int status = CL_SUCCESS;
  const auto handle = function(arguments..., &status);
  check(status, action);
  return Owned<std::remove_const_t<decltype(handle)>>(handle);
}

/// The text that one of the driver's `clGet...Info` functions gives, or none if it fails.
template <typename Function, typename... Arguments>
std::string query_text(Function function, Arguments... arguments) {
  std::size_t size = 0;
  function(arguments..., 0, nullptr, &size);
  std::string text(size, '\0');
  function(arguments..., size, text.data(), nullptr);
  text.erase(text.find_last_not_of(std::string_view(" \n\0", 3)) + 1);
  return text;
}

}  // namespace kamerton::gpu::opencl
