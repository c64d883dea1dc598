#pragma once

#include <cstddef>
#include <memory>

#include "backends/cuda/runtime.h"

struct cublasContext;

namespace kamerton::cuda {

/// cuBLAS, opened on first use: it is large, slow to start, and quantised models do not need it.
class Blas {
 public:
  static constexpr std::size_t workspace_bytes = std::size_t{32} << 20;

  /// Opens the library, if it has not been tried yet.
  static bool installed();

  /// Throws DeviceError if the library is absent.
  Blas(Stream& stream, std::byte* workspace);

  /// Rows of halves, `width` long.
  struct Halves {
    const std::byte* data;
    int rows;
    int width;
  };

  /// output[token * stride + row] = weights[row] . inputs[token], summed in float.
  void multiply(const Halves& weights, const Halves& inputs, float* output, int stride);

 private:
  static void destroy(cublasContext* handle);

  Stream& stream_;
  Owned<cublasContext*, destroy> handle_;
};

}  // namespace kamerton::cuda
