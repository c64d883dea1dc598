#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/product.h"
#include "tuning/choices.h"

namespace kamerton::cuda {

/// What multiplies quantised weights by a large batch.
enum class PrefillKernel { wgmma, int8, blas };

/// What multiplies halves: float weights, and quantised ones expanded for PrefillKernel::blas.
enum class Gemm { cublas, pedantic, half2 };

/// A device's hardware with every choice made.
struct Settings {
  Hardware hardware;
  bool graphs = false;
  bool overlap = false;
  MatvecTuning matvec;
  int lookahead_bytes = 0;
  SplitTuning split;
  PrefillKernel prefill = PrefillKernel::int8;
  Gemm gemm = Gemm::cublas;
  int prefill_from = 0;  ///< The fewest tokens that make a large batch.
  bool wgmma_attention = false;
  /// Empty to choose by the shape of each product.
  std::optional<BlockShape> int8_shape;
  std::optional<BlockShape> wgmma_shape;
  /// The percentage of the missing experts that the CPU runs. A stage measures it if it is empty.
  std::optional<int> cpu_share;
  int forced_misses = 0;            ///< See Fetch.
  double bus_bytes_per_second = 0;  ///< Only for a stage that caches experts.
};

std::vector<Choice> list_choices(const Hardware& hardware);

/// Throws ArgumentError for a pick that the hardware cannot run.
Settings resolve_settings(const Hardware& hardware, const Picks& picks);

}  // namespace kamerton::cuda
