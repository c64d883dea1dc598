#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "backends/cuda/kernels/step.h"
#include "backends/rounds.h"

namespace kamerton::cuda {

/// A Round as kernels see it. Sequences with one row are not among its pieces.
struct PromptRound {
  SequenceList pieces;
  std::span<const StateCopy> copies;
};

/// Packs batches into pinned memory, from where a kernel fetches them.
class StepBuffer {
 public:
  /// The size of the pinned buffer and of its copy on the device.
  static std::size_t bytes(const StageLimits& limits, int vocabulary);

  StepBuffer(const StageLimits& limits, int vocabulary, std::byte* device);

  /// The result points into the device's copy. Its addresses depend only on the numbers of rows,
  /// segments and outputs.
  Step pack(const Batch& batch);

  /// Of the batch last packed.
  [[nodiscard]] std::span<const PromptRound> rounds() const { return rounds_; }

  void enqueue_fetch(Stream& stream) const { fetch_step(stream, pinned_.get(), device_); }

 private:
  void pack_rounds(const Batch& batch, const SequenceList& prompts);
  /// Returns the offset, in words, of a place for `count` values.
  template <typename Value>
  int reserve(std::size_t count);
  template <typename Value>
  int append(std::span<const Value> values);
  template <typename Value>
  void store(int offset, int index, const Value& value);

  std::size_t capacity_;  ///< In words, as is the length.
  std::size_t length_ = 0;
  PinnedBuffer pinned_;
  std::byte* device_;
  RoundCutter cutter_;
  std::vector<PromptRound> rounds_;
};

}  // namespace kamerton::cuda
