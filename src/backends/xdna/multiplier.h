#pragma once

#include <array>
#include <random>
#include <span>
#include <vector>

#include "backends/xdna/encoding.h"
#include "backends/xdna/tiled_weights.h"

namespace kamerton::xdna {

/// Computes a product of any size as a series of the design's runs.
///
/// Each tile of inputs is packed once, and meets a column of weight tiles. Several runs are queued,
/// each with its own sums, so the NPU goes from one to the next while the CPU adds up an earlier
/// run and packs the next inputs. One thread does that, so the other cores can sleep.
class Multiplier {
 public:
  Multiplier(const Design& design, Kernel& kernel);

  /// See OffloadedProduct.
  void multiply(const TiledWeights& weights, std::span<const float> input, std::span<float> output);

 private:
  struct Inputs {
    Buffer lines;
    std::vector<float> scales;  ///< Of each line.
  };

  struct Job;
  struct Run;

  void pack(const Job& job, const Run& run);
  void collect(const Job& job, const Run& run);
  void check_samples(const Run& run);

  const Design& design_;
  Kernel& kernel_;
  LineEncoder encoder_;
  std::array<Inputs, Kernel::queue_depth> inputs_;
  std::array<Buffer, Kernel::queue_depth> sums_;
  std::minstd_rand random_;
};

}  // namespace kamerton::xdna
