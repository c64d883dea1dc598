#include "backends/cuda/blas.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include <optional>
#include <string>

#include "base/error.h"

namespace kamerton::cuda {
namespace {

/// C++ overloads this one, so its type cannot be taken from the header.
using GemmFunction = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                    int, const void*, const void*, cudaDataType, int, const void*,
                                    cudaDataType, int, const void*, void*, cudaDataType, int,
                                    cublasComputeType_t, cublasGemmAlgo_t);

struct Library {
  decltype(cublasCreate_v2)* create;
  decltype(cublasDestroy_v2)* destroy;
  decltype(cublasSetStream_v2)* set_stream;
  decltype(cublasSetWorkspace_v2)* set_workspace;
  decltype(cublasGetStatusString)* describe;
  GemmFunction* gemm;
};

std::string library_name() {
  return "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
}

std::optional<Library> open_library() {
  void* handle = dlopen(library_name().c_str(), RTLD_LAZY | RTLD_LOCAL);
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    return function != nullptr;
  };
  Library functions{};
  const bool complete = handle != nullptr && find(functions.create, "cublasCreate_v2") &&
                        find(functions.destroy, "cublasDestroy_v2") &&
                        find(functions.set_stream, "cublasSetStream_v2") &&
                        find(functions.set_workspace, "cublasSetWorkspace_v2") &&
                        find(functions.describe, "cublasGetStatusString") &&
                        find(functions.gemm, "cublasGemmEx");
  return complete ? std::optional(functions) : std::nullopt;
}

const Library* library() {
  static const std::optional<Library> opened = open_library();
  return opened ? &*opened : nullptr;
}

void check_blas(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw DeviceError("cuBLAS cannot {}: {}", action, library()->describe(status));
  }
}

}  // namespace

bool Blas::installed() {
  return library() != nullptr;
}

Blas::Blas(Stream& stream, std::byte* workspace) : stream_(stream) {
  if (!installed()) {
    throw DeviceError("cannot load {}; install the CUDA toolkit's cuBLAS", library_name());
  }
  cublasHandle_t handle = nullptr;
  check_blas(library()->create(&handle), "start");
  handle_.reset(handle);
  check_blas(library()->set_stream(handle, stream.get()), "use a stream");
  check_blas(library()->set_workspace(handle, workspace, workspace_bytes), "use a workspace");
}

void Blas::destroy(cublasContext* handle) {
  library()->destroy(handle);
}

void Blas::multiply(const Halves& weights, const Halves& inputs, float* output, int stride) {
  const float one = 1;
  const float zero = 0;
  check_blas(library()->gemm(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, weights.rows, inputs.rows,
                             weights.width, &one, weights.data, CUDA_R_16F, weights.width,
                             inputs.data, CUDA_R_16F, inputs.width, &zero, output, CUDA_R_32F,
                             stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
             "multiply matrices");
  stream_.fence();
}

}  // namespace kamerton::cuda
