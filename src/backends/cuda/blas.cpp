#include "backends/cuda/blas.h"

#include <cublas_v2.h>

#include <algorithm>
#include <optional>
#include <string>

#include "backends/library.h"
#include "base/error.h"
#include "base/half.h"

namespace kamerton::cuda {
namespace {

/// C++ overloads this one, so its type cannot be taken from the header.
using GemmFunction = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                    int, const void*, const void*, cudaDataType, int, const void*,
                                    cudaDataType, int, const void*, void*, cudaDataType, int,
                                    cublasComputeType_t, cublasGemmAlgo_t);

struct Functions {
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

std::optional<Functions> open_library() {
  const Library library(library_name());
  Functions functions{};
  const bool complete = library.find(functions.create, "cublasCreate_v2") &&
                        library.find(functions.destroy, "cublasDestroy_v2") &&
                        library.find(functions.set_stream, "cublasSetStream_v2") &&
                        library.find(functions.set_workspace, "cublasSetWorkspace_v2") &&
                        library.find(functions.describe, "cublasGetStatusString") &&
                        library.find(functions.gemm, "cublasGemmEx");
  return complete ? std::optional(functions) : std::nullopt;
}

const Functions* api() {
  static const std::optional<Functions> opened = open_library();
  return opened ? &*opened : nullptr;
}

void check_blas(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw DeviceError("cuBLAS cannot {}: {}", action, api()->describe(status));
  }
}

}  // namespace

bool Blas::installed() {
  return api() != nullptr;
}

std::string Blas::describe() {
  return installed() ? Library(library_name()).path_of("cublasGemmEx")
                     : fmt::format(
                           "{} is missing, so prompts on F16, BF16 and F32 weights are slow; "
                           "install the CUDA toolkit's cuBLAS",
                           library_name());
}

Blas::Blas(Stream& stream, std::byte* workspace, bool pedantic)
    : stream_(stream), partials_(pedantic ? workspace + workspace_bytes / 2 : nullptr) {
  if (!installed()) {
    throw DeviceError("cannot load {}; install the CUDA toolkit's cuBLAS", library_name());
  }
  cublasHandle_t handle = nullptr;
  check_blas(api()->create(&handle), "start");
  handle_.reset(handle);
  check_blas(api()->set_stream(handle, stream.get()), "use a stream");
  check_blas(
      api()->set_workspace(handle, workspace, pedantic ? workspace_bytes / 2 : workspace_bytes),
      "use a workspace");
}

void Blas::destroy(cublasContext* handle) {
  api()->destroy(handle);
}

void Blas::multiply(const Halves& weights, const Halves& inputs, Sums sums) {
  if (partials_ != nullptr) {
    multiply_pedantically(weights, inputs, sums);
    return;
  }
  const float one = 1;
  const float zero = 0;
  check_blas(api()->gemm(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, weights.rows, inputs.rows,
                         weights.width, &one, weights.data, CUDA_R_16F, weights.width, inputs.data,
                         CUDA_R_16F, inputs.width, &zero, sums.values, CUDA_R_32F, sums.stride,
                         CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
             "multiply matrices");
  stream_.fence();
}

void Blas::multiply_pedantically(const Halves& weights, const Halves& inputs, Sums sums) {
  // Sums of more halves than this would be less precise than 8-bit inputs are.
  constexpr int summed_columns = 256;
  const Half one = Half::from_float(1);
  const Half zero = Half::from_float(0);
  const int most_rows = static_cast<int>(workspace_bytes / 2 / sizeof(Half)) / inputs.rows / 8 * 8;
  for (int row = 0; row < weights.rows; row += most_rows) {
    const int rows = std::min(most_rows, weights.rows - row);
    const std::byte* first = weights.data + sizeof(Half) * row * weights.width;
    for (int column = 0; column < weights.width; column += summed_columns) {
      const std::size_t skipped = sizeof(Half) * column;
      check_blas(api()->gemm(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, rows, inputs.rows,
                             std::min(summed_columns, weights.width - column), &one,
                             first + skipped, CUDA_R_16F, weights.width, inputs.data + skipped,
                             CUDA_R_16F, inputs.width, &zero, partials_, CUDA_R_16F, rows,
                             CUBLAS_COMPUTE_16F_PEDANTIC, CUBLAS_GEMM_DEFAULT),
                 "multiply matrices");
      stream_.fence();
      widen_partial_sums(stream_, {partials_, inputs.rows, rows}, column > 0,
                         {sums.values + row, sums.stride});
    }
  }
}

}  // namespace kamerton::cuda
