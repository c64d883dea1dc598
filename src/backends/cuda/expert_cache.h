#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/arena.h"
#include "backends/cuda/host/expert_runner.h"
#include "backends/cuda/kernels/expert_cache.h"
#include "backends/cuda/upload.h"

namespace kamerton::cuda {

/// An Experts op's weights in pinned memory, and the slots in which the device keeps the latest.
class ExpertCache {
 public:
  /// Up to `routed_tokens` of a batch can have experts with few rows.
  ExpertCache(const ExpertsOp& op, int used, int slots, int routed_tokens, Arena& arena);

  /// Gate (empty if there is none), up and down. Where a product takes an expert's number, it now
  /// takes a slot's.
  [[nodiscard]] std::array<Part, 3> parts() const;
  /// The same for the CPU, but for the order of its sums.
  [[nodiscard]] const HostedExperts& hosted() const { return hosted_; }
  [[nodiscard]] const ExpertPool& pool() const { return pool_; }

  /// What an Uploader must be sized for.
  [[nodiscard]] std::vector<Placement> placements() const;
  /// Fills the pinned memory, and the slots with the first experts.
  void load(Uploader& uploader, Stream& stream) const;

 private:
  [[nodiscard]] std::size_t first_matrix() const { return hosted_.gated ? 0 : 1; }
  [[nodiscard]] Matrix matrix_in(std::byte* record, std::size_t index) const;

  std::array<const Tensor*, 3> tensors_;
  std::array<std::span<const float>, 3> biases_;
  ExpertPool pool_;
  HostedExperts hosted_;
  std::byte* records_ = nullptr;
  int slots_;
};

/// A line for the log, or none if no expert has been needed.
std::string describe_tally(const ExpertTally& tally);

}  // namespace kamerton::cuda
