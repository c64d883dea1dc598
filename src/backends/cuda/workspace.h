#pragma once

#include <cstddef>

#include "backends/cuda/blas.h"
#include "backends/cuda/settings.h"

namespace kamerton::cuda {

/// Ops run one after another, so they share their temporary memory. Each raises these to its needs.
struct WorkspaceSize {
  std::size_t operand_bytes = 0;
  std::size_t raw_floats = 0;
  std::size_t expanded_bytes = 0;
  bool blas = false;
  bool attention = false;
};

struct Workspace {
  std::byte* operand = nullptr;  ///< A product's converted input, or prepared queries.
  float* token_scales = nullptr;
  float* raw = nullptr;           ///< Products that await their epilogue.
  std::byte* expanded = nullptr;  ///< A slab of weights as halves.
  std::byte* blas = nullptr;      ///< Null if no op uses cuBLAS.
  SplitScratch split;
};

/// What an op needs to enqueue its kernels.
struct Context {
  Stream& stream;
  const Settings& settings;
  const Workspace& workspace;
  Blas* blas;
  const Step& step;
};

}  // namespace kamerton::cuda
