#include "backends/cuda/restricted_kernels.h"

#include <cuda.h>

#include <map>
#include <mutex>
#include <tuple>

#include "backends/cuda/diagnosis.h"
#include "backends/cuda/throttling/ptx.h"
#include "backends/library.h"
#include "base/error.h"

namespace kamerton::cuda {
namespace {

/// Only a replacement that the user has forced comes this far.
[[noreturn]] void refuse_old_driver() {
  throw DeviceError("{}, or force no replacement with --set or GGML_CUDA_CMP_MODE",
                    describe_old_driver());
}

/// The runtime has these only from CUDA 12.8 on.
struct Driver {
  Driver() {
    const Library library(driver_library);
    if (!library.find(name_of, "cuFuncGetName") || !library.find(load, "cuModuleLoadData") ||
        !library.find(find_function, "cuModuleGetFunction") ||
        !library.find(get_attribute, "cuFuncGetAttribute") ||
        !library.find(set_attribute, "cuFuncSetAttribute") ||
        !library.find(launch, "cuLaunchKernel") || !library.find(describe, "cuGetErrorString")) {
      refuse_old_driver();
    }
  }

  void check(CUresult status, const char* action) const {
    if (status == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
      refuse_old_driver();
    }
    if (const char* reason = "unknown error"; status != CUDA_SUCCESS) {
      describe(status, &reason);
      throw DeviceError("CUDA cannot {}: {}", action, reason);
    }
  }

  CUresult (*name_of)(const char**, CUfunction) = nullptr;
  decltype(cuModuleLoadData)* load = nullptr;
  decltype(cuModuleGetFunction)* find_function = nullptr;
  decltype(cuFuncGetAttribute)* get_attribute = nullptr;
  decltype(cuFuncSetAttribute)* set_attribute = nullptr;
  decltype(cuLaunchKernel)* launch = nullptr;
  decltype(cuGetErrorString)* describe = nullptr;
};

const Driver& driver() {
  static const Driver opened;
  return opened;
}

/// Its module stays loaded, as the module's own kernels do.
CUfunction compile(const void* kernel, const InstructionSet& allowed, int device) {
  static const PtxIndex index(embedded_ptx());
  const Driver& api = driver();
  const char* action = "compile a kernel";
  cudaFunction_t usual = nullptr;
  check(cudaGetFuncBySymbol(&usual, kernel), action);
  const char* name = nullptr;
  api.check(api.name_of(&name, usual), action);

  const PtxIndex::Kernel source = index.extract(name);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  api.check(api.load(&module, restrict_instructions(source.module, allowed).c_str()), action);
  api.check(api.find_function(&function, module, source.symbol.c_str()), action);

  int limit = 0;
  int taken = 0;
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), action);
  api.check(api.get_attribute(&taken, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), action);
  api.check(
      api.set_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit - taken),
      action);
  return function;
}

CUfunction find(const void* kernel, const InstructionSet& allowed) {
  static std::mutex mutex;
  static std::map<std::tuple<int, const void*, InstructionSet>, CUfunction> functions;
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  const std::scoped_lock lock(mutex);
  CUfunction& function = functions[{device, kernel, allowed}];
  if (function == nullptr) {
    function = compile(kernel, allowed, device);
  }
  return function;
}

}  // namespace

void launch_restricted(const void* kernel, const InstructionSet& allowed, const LaunchShape& shape,
                       cudaStream_t stream, void* arguments) {
  const auto& [grid, threads, shared_bytes] = shape;
  driver().check(driver().launch(find(kernel, allowed), grid.x, grid.y, grid.z, threads, 1, 1,
                                 shared_bytes, stream, &arguments, nullptr),
                 "launch a kernel");
}

}  // namespace kamerton::cuda
