#pragma once

#include <cstddef>

#include "backends/cuda/host/mailbox.h"
#include "backends/cuda/kernels/exact_math.h"
#include "backends/cuda/kernels/matvec_plan.h"
#include "formats/quant/weight_format.h"

/// The CPU's kernels for weights in the card's layout. They give the bits that matvec.cu gives.
namespace kamerton::cuda {

/// Rows of tiles times one token.
struct TileTask {
  WeightFormat format = WeightFormat::f32;
  const std::byte* matrix = nullptr;
  int tile_bytes = 0;
  int column_tiles = 0;
  SumOrder order;
  int first_tile = 0;
  int tiles = 0;
  const InputBlock* input = nullptr;
  float* sums = nullptr;  ///< One for each of the task's rows. They come in with what to start at.
};

/// Makes a block of an expert's hidden row from the sums of its gate and up matrices.
struct GateTask {
  Gating gating;
  bool gated = true;  ///< Otherwise the result is the squared ReLU of the second sums.
  float factor = 1;   ///< Multiplies the sums, before their biases are added.
  float weight = 1;   ///< Multiplies the results.
  std::array<std::array<float, InputBlock::columns>, 2> sums{};
  std::array<std::array<float, InputBlock::columns>, 2> biases{};
};

struct TileKernels {
  void (*multiply)(const TileTask& task);
  InputBlock (*gate)(const GateTask& task);
};

/// Null unless the CPU has AVX2.
const TileKernels* find_tile_kernels();

}  // namespace kamerton::cuda
