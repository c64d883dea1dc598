#pragma once

#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/kernels/product.h"

namespace kamerton::cuda {

/// Everything between two of cuBLAS's products: the first one's epilogue, a Norm op, and the
/// second one's plain operand. Either of the first two may be missing.
struct Bridge {
  int width = 0;
  /// Null for no product. Its token scales are still in the operand.
  RawProducts raw;
  Product product;  ///< Of one matrix, which adds or activates.
  bool stores_product = false;
  NormLayer norm;  ///< Its weight is null for none. It does not accumulate.
  bool stores_norm = false;
  Operand operand;
};

inline constexpr int widest_bridge = 16384;

constexpr bool suits_bridge(int width) {
  return width % 8 == 0 && width <= widest_bridge;
}

void cross_bridge(Stream& stream, const Bridge& bridge);

}  // namespace kamerton::cuda
