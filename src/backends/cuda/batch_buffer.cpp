#include "backends/cuda/batch_buffer.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace kamerton::cuda {

std::size_t BatchBuffer::bytes(const StageLimits& limits, int vocabulary) {
  return round_up(PackedBatch::capacity(limits, vocabulary) * sizeof(std::int32_t),
                  batch_granule_bytes);
}

BatchBuffer::BatchBuffer(const StageLimits& limits, int vocabulary, std::byte* device)
    : bytes_(bytes(limits, vocabulary)),
      pinned_(allocate_pinned(bytes_)),
      device_(device),
      packed_(limits, vocabulary, PackedBatch::Memories::one_for_each_row) {}

DeviceBatch BatchBuffer::pack(const Batch& batch) {
  packed_.pack(batch,
               {reinterpret_cast<std::int32_t*>(pinned_.get()), bytes_ / sizeof(std::int32_t)});
  const PackedHeader& header = packed_.header();
  return {.words = device_words(0),
          .tokens = device_words(header.tokens),
          .positions = device_words(header.positions),
          .media_rows = batch.media.empty() ? nullptr : device_words(header.media_rows),
          .last_seen = device_words(header.last_seen),
          .places = device_words(header.places),
          .span_shifts = device_words(header.span_shifts),
          .requests = reinterpret_cast<const PackedOutput*>(device_words(header.outputs)),
          .single_rows = list(packed_.single_rows()),
          .prompts = list(packed_.prompts()),
          .memories = list(packed_.memories()),
          .rows = batch.rows(),
          .outputs = static_cast<int>(batch.outputs.size()),
          .decodes = batch.phase == Phase::decode,
          .adapters = batch.uses_adapters() ? header.adapters : 0,
          .row_scales = reinterpret_cast<const float*>(device_words(header.row_scales)),
          .output_scales = reinterpret_cast<const float*>(device_words(header.output_scales))};
}

SegmentList BatchBuffer::list(SegmentRun run) const {
  const auto* all = reinterpret_cast<const PackedSegment*>(device_words(packed_.header().segments));
  return {all + run.first, run.count, run.most_rows};
}

std::span<const PackedSegment> BatchBuffer::on_host(const SegmentList& list) const {
  if (list.count == 0) {
    return {};
  }
  const std::byte* first =
      pinned_.get() + (reinterpret_cast<const std::byte*>(list.segments) - device_);
  return {reinterpret_cast<const PackedSegment*>(first), static_cast<std::size_t>(list.count)};
}

int BatchBuffer::longest(const SegmentList& list) const {
  int tokens = 0;
  for (const PackedSegment& segment : on_host(list)) {
    tokens = std::max(tokens, segment.position + segment.rows);
  }
  return tokens;
}

}  // namespace kamerton::cuda
