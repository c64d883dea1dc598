#pragma once

#include <cstddef>

#include "backends/cuda/kernels/attention.h"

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

}  // namespace kamerton::cuda
