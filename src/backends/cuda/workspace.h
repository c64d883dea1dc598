#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "backends/cuda/blas.h"
#include "backends/cuda/kernels/mixers.h"
#include "backends/cuda/settings.h"
#include "backends/cuda/step_buffer.h"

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

/// A product, split or from cuBLAS, whose sums still await their epilogue.
struct DeferredSums {
  RawProducts raw;
  Product product;
  int tokens;
  const float* token_scales = nullptr;  ///< Those of cuBLAS's operand.
};

struct DeferredNorm {
  NormLayer layer;
  int rows;
};

/// What earlier ops have left undone, in order. The next op may do it as it reads its input, which
/// saves kernels and passes over memory.
struct Deferred {
  std::optional<DeferredSums> sums;
  std::optional<DeferredNorm> norm;
};

/// What an op needs to enqueue its kernels.
struct Context {
  Stream& stream;
  const Settings& settings;
  const Workspace& workspace;
  Blas* blas;
  const Step& step;
  Lookahead lookahead;
  Deferred& deferred;
  std::span<const PromptRound> rounds;  ///< The step's prompts, for the recurrent ops.

  void finish_sums() const {
    if (const auto sums = std::exchange(deferred.sums, std::nullopt)) {
      finish_products(stream, sums->raw, sums->token_scales, sums->tokens, sums->product);
    }
  }

  void finish_deferred() const {
    finish_sums();
    if (const auto norm = std::exchange(deferred.norm, std::nullopt)) {
      normalize_rows(stream, norm->layer, norm->rows, {});
    }
  }
};

}  // namespace kamerton::cuda
