#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "backends/cuda/kernels/matmul_half2.h"

struct cublasContext;

namespace kamerton::cuda {

/// cuBLAS, opened on first use: it is large, slow to start, and quantised models do not need it.
class Blas {
 public:
  static constexpr std::size_t workspace_bytes = std::size_t{32} << 20;

  /// Opens the library, if it has not been tried yet.
  static bool installed();

  /// Its file and version, or what its absence costs.
  static std::string describe();

  /// Throws DeviceError if the library is absent. Pedantic products use no tensor cores, and sum in
  /// halves: see `largest_summed_half`.
  Blas(Stream& stream, std::byte* workspace, bool pedantic);

  /// sums[token][row] = weights[row] . inputs[token]
  void multiply(const Halves& weights, const Halves& inputs, Sums sums);

 private:
  static void destroy(cublasContext* handle);
  void multiply_pedantically(const Halves& weights, const Halves& inputs, Sums sums);

  Stream& stream_;
  Owned<cublasContext*, destroy> handle_;
  std::byte* partials_;  ///< Half of the workspace if pedantic, or else null.
};

}  // namespace kamerton::cuda
