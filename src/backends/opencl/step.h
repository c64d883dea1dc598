#pragma once

#include <cstdint>
#include <vector>

#include "backends/opencl/resources.h"
#include "backends/rounds.h"

namespace kamerton::opencl {

/// A batch, and its description on the device, which kernels/shared.h lays out.
struct Step {
  const Batch& batch;
  const Buffer& buffer;
  /// For the recurrent ops. Their pieces, in order, are the device's segments from `first_piece`
  /// on.
  std::span<const Round> rounds;
  int first_piece = 0;
};

/// Sends each batch to the device in one write.
class StepWriter {
 public:
  /// `vocabulary` is 0 for a stage that has no Select op.
  StepWriter(Resources& resources, int vocabulary);

  /// The queue must have finished the last step.
  Step write(Queue& queue, const Batch& batch);

 private:
  /// Returns the offset of the first item.
  template <typename Item>
  int append(std::span<const Item> items);
  template <typename Item>
  void put(int offset, std::size_t index, const Item& item);

  const StageLimits& limits_;
  std::size_t mask_words_;
  std::vector<std::int32_t> words_;
  int size_ = 0;
  const Buffer& buffer_;
  RoundCutter cutter_;
};

}  // namespace kamerton::opencl
