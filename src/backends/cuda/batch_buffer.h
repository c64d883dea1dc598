#pragma once

#include <cstddef>
#include <span>

#include "backends/cuda/kernels/batch.h"
#include "backends/packed_batch.h"

namespace kamerton::cuda {

/// Packs batches into pinned memory, from where a kernel fetches them.
class BatchBuffer {
 public:
  /// The size of the pinned buffer and of its copy on the device.
  static std::size_t bytes(const StageLimits& limits, int vocabulary);

  BatchBuffer(const StageLimits& limits, int vocabulary, std::byte* device);

  /// The result points into the device's copy. Its addresses depend only on the numbers of rows,
  /// segments and outputs.
  DeviceBatch pack(const Batch& batch);

  // These are of the batch last packed.
  [[nodiscard]] std::span<const PackedRound> rounds() const { return packed_.rounds(); }
  [[nodiscard]] SegmentList list(SegmentRun run) const;
  [[nodiscard]] std::span<const PackedSegment> on_host(const SegmentList& list) const;
  /// The most tokens that a segment's sequence has at its end, or 0.
  [[nodiscard]] int longest(const SegmentList& list) const;

  void enqueue_fetch(Stream& stream) const { fetch_batch(stream, pinned_.get(), device_); }

 private:
  [[nodiscard]] const std::int32_t* device_words(int offset) const {
    return reinterpret_cast<const std::int32_t*>(device_) + offset;
  }

  std::size_t bytes_;
  PinnedBuffer pinned_;
  std::byte* device_;
  PackedBatch packed_;
};

}  // namespace kamerton::cuda
