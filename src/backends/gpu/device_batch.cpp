#include "backends/gpu/device_batch.h"

#include "backends/gpu/kernels/shared.h"

namespace kamerton::gpu {

static_assert(page_slots == page_tokens);

BatchSender::BatchSender(Resources& resources, int vocabulary)
    : packed_(resources.limits(), vocabulary, PackedBatch::Memories::as_given),
      words_(resources.queue() != nullptr ? PackedBatch::capacity(resources.limits(), vocabulary)
                                          : 0),
      buffer_(resources.allocate(
          PackedBatch::capacity(resources.limits(), vocabulary) * sizeof(std::int32_t),
          &MemoryUse::scratch)) {}

DeviceBatch BatchSender::send(Queue& queue, const Batch& batch) {
  packed_.pack(batch, words_);
  queue.write(buffer_, 0, std::as_bytes(std::span(words_).first(packed_.header().length)));
  return {batch, packed_, buffer_};
}

}  // namespace kamerton::gpu
