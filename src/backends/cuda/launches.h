#pragma once

#include <algorithm>
#include <span>

#include "backends/cuda/passes.h"

/// Cutting a product into the launches that the kernels can take.
namespace kamerton::cuda {

inline std::span<const Part> parts_of(const Product& product) {
  return std::span(product.parts).first(product.part_count);
}

/// Whether one launch can take all the parts and the epilogue: see Product.
inline bool fusable(const Product& product) {
  if (!product.has_common_epilogue()) {
    return false;
  }
  const Matrix& first = product.parts[0].matrix;
  return std::ranges::all_of(parts_of(product), [&](const Part& part) {
    return part.matrix.format == first.format ||
           (!product.gated() && first.quantized() && part.matrix.quantized() &&
            first.coded == part.matrix.coded);
  });
}

/// Calls `launch(product)` for each launch, and then adds any epilogue that they leave undone.
template <typename Function>
void for_each_launch(const Lowering& lowering, const Product& product, int tokens,
                     const Function& launch) {
  if (fusable(product)) {
    launch(product);
    return;
  }
  const bool stores = product.epilogue == Epilogue::store;
  const RawProducts raw{product.gated() ? lowering.workspace.raw : product.output, product.rows()};
  const Product all = stores ? product : unfinished(product, raw);
  // Each launch takes as many of the remaining parts as it can.
  for (int next = 0; next < all.part_count;) {
    Product some = all;
    for (some.part_count = 0; next < all.part_count; ++next) {
      some.parts[some.part_count++] = all.parts[next];
      if (!fusable(some)) {
        --some.part_count;
        break;
      }
    }
    launch(some);
  }
  if (!stores) {
    lowering.add(FinishSums{raw, product, tokens});
  }
}

}  // namespace kamerton::cuda
