#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "formats/tensor.h"

/// An accelerator that takes single matrix products from a device, which keeps all else.
namespace kamerton {

/// Matrices that share an input, in the accelerator's memory.
class OffloadedProduct {
 public:
  OffloadedProduct() = default;
  OffloadedProduct(const OffloadedProduct&) = delete;
  OffloadedProduct& operator=(const OffloadedProduct&) = delete;
  virtual ~OffloadedProduct() = default;

  /// Takes [token][columns], and gives [token][the matrices' rows, side by side]. Throws
  /// DeviceError, after which the output is undefined and the accelerator takes no more work.
  virtual void multiply(std::span<const float> input, std::span<float> output) = 0;
};

struct OffloadInfo {
  std::string fingerprint;   ///< Whatever decides its speed.
  int tile_tokens = 0;       ///< Batches are padded to a multiple of this.
  std::uint64_t budget = 0;  ///< The most host memory that its weights may take.
};

/// It has passed a check of its answers, and outlives its products. Any thread may use it.
class MatrixOffload {
 public:
  using Matrices = std::span<const Tensor* const>;

  MatrixOffload() = default;
  MatrixOffload(const MatrixOffload&) = delete;
  MatrixOffload& operator=(const MatrixOffload&) = delete;
  virtual ~MatrixOffload() = default;

  [[nodiscard]] virtual const OffloadInfo& info() const = 0;
  /// What `load` would allocate.
  [[nodiscard]] virtual std::uint64_t bytes_for(Matrices matrices) const = 0;
  /// Copies matrices of one width, in any formats. Throws ResourceError if the system refuses the
  /// memory, and DeviceError.
  [[nodiscard]] virtual std::unique_ptr<OffloadedProduct> load(Matrices matrices, int threads) = 0;
};

/// Throws Error, with the reason and the remedy, if there is no usable accelerator.
using OffloadOpener = std::function<std::unique_ptr<MatrixOffload>()>;

/// What a Device also is, if it honours an OffloadRequest.
class Offloading {
 public:
  /// Opens the accelerator at the first call. Null if it is unusable, which is logged once.
  [[nodiscard]] virtual MatrixOffload* offload() const = 0;

 protected:
  ~Offloading() = default;
};

}  // namespace kamerton
