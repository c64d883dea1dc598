#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "backends/cuda/blas.h"
#include "backends/cuda/settings.h"

namespace kamerton::cuda {

/// Ops run one after another, so they share their temporary memory. Each raises these to its needs.
struct WorkspaceSize {
  std::size_t operand_bytes = 0;
  int operand_rows = 0;
  std::size_t raw_floats = 0;
  std::size_t sorted_floats = 0;
  std::size_t order_integers = 0;
  std::size_t split_floats = 0;
  std::size_t expanded_bytes = 0;
  bool blas = false;
  bool attention = false;
};

struct Workspace {
  std::byte* operand = nullptr;  ///< A product's converted input, or prepared queries.
  float* token_scales = nullptr;
  float* raw = nullptr;           ///< Products that await their epilogue.
  float* sorted = nullptr;        ///< Rows sorted by expert.
  int* order = nullptr;           ///< An ExpertOrder.
  float* splits = nullptr;        ///< The partial sums of a split product.
  std::byte* expanded = nullptr;  ///< A slab of weights as halves.
  std::byte* blas = nullptr;      ///< Null if no op uses cuBLAS.
  SplitScratch split;
};

/// A split product whose sums are still to be added to its output. The next op can do that as it
/// prepares its operand, which saves a kernel.
struct DeferredSums {
  RawProducts raw;
  Product product;
  int tokens;
};

/// What an op needs to enqueue its kernels.
struct Context {
  Stream& stream;
  const Settings& settings;
  const Workspace& workspace;
  Blas* blas;
  const Step& step;
  Lookahead lookahead;
  std::optional<DeferredSums>& deferred;

  void finish_deferred() const {
    if (const auto sums = std::exchange(deferred, std::nullopt)) {
      finish_products(stream, sums->raw, nullptr, sums->tokens, sums->product);
    }
  }
};

}  // namespace kamerton::cuda
