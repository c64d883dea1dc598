#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backends/cpu/system/thread_pool.h"
#include "backends/cuda/host/tile_kernels.h"

namespace kamerton::cuda {

/// One op's experts in the host's memory. Each is a *record*: any gate, and its up and down
/// matrices, as tiles, each followed by any biases.
struct HostedExperts {
  struct Matrix {
    WeightFormat format = WeightFormat::f32;
    std::size_t offset = 0;  ///< In a record.
    int tile_bytes = 0;
    std::optional<std::size_t> bias_offset;
    SumOrder order;
  };

  const std::byte* records = nullptr;
  std::size_t record_bytes = 0;
  int count = 0;
  int used = 0;  ///< By each token.
  int width = 0;
  int hidden = 0;
  std::array<Matrix, 3> matrices;
  Gating gating;
  bool gated = true;  ///< Otherwise the first matrix is not there: see GateTask.
};

/// Runs the experts that a mailbox asks for, on a pool of threads.
class ExpertRunner {
 public:
  ExpertRunner(const TileKernels& kernels, cpu::ThreadPlan plan);

  /// Writes the results, but leaves the header alone.
  void run(const Mailbox& mailbox);

 private:
  /// A token's choice of an expert.
  struct Pair {
    int expert;
    int token;
    int rank;
  };
  class Request;

  const TileKernels& kernels_;
  cpu::ThreadPool pool_;
  std::vector<Pair> pairs_;         ///< Sorted by expert.
  std::vector<int> expert_starts_;  ///< Into the pairs, and then their end.
  std::vector<InputBlock> hidden_;  ///< A row for each pair.
};

}  // namespace kamerton::cuda
