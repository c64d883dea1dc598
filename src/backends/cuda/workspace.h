#pragma once

#include <cstddef>
#include <span>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/expert_cache.h"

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
  std::size_t low_floats = 0;
  std::size_t addend_floats = 0;
  std::size_t share_floats = 0;
  std::size_t mailbox_floats = 0;  ///< These are not shared: each op adds its own.
  // The CPU's mailbox.
  std::size_t host_route_floats = 0;
  std::size_t host_input_blocks = 0;
  std::size_t host_result_floats = 0;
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
  float* shares = nullptr;        ///< MixLayer::parts, which outlast other ops.
  // For adapters: see kernels/adapter.h.
  float* lows = nullptr;
  float* addends = nullptr;
  std::span<float> mailboxes;
  ExpertTally* expert_tally = nullptr;  ///< Null with no cache of experts.
  Postbox postbox;                      ///< Empty unless the CPU can run some of them.
  SplitScratch split;
};

}  // namespace kamerton::cuda
