#pragma once

#include <cstdint>
#include <vector>

#include "backends/gpu/resources.h"
#include "backends/packed_batch.h"

namespace kamerton::gpu {

/// A batch, with its packed copy on the device.
struct DeviceBatch {
  const Batch& host;
  const PackedBatch& packed;
  const Buffer& buffer;

  /// Where that entry of the packed segments is, for a kernel that should not wait for the header.
  [[nodiscard]] int segment_offset(int index) const {
    return packed.header().segments + index * static_cast<int>(sizeof(PackedSegment) / sizeof(int));
  }
};

/// Sends each batch to the device in one write.
class BatchSender {
 public:
  /// `vocabulary` is 0 for a stage that has no Select op.
  BatchSender(Resources& resources, int vocabulary);

  /// The queue must have finished the last batch.
  DeviceBatch send(Queue& queue, const Batch& batch);

 private:
  PackedBatch packed_;
  std::vector<std::int32_t> words_;
  const Buffer& buffer_;
};

}  // namespace kamerton::gpu
