#pragma once

#include <cstdint>

#include "backends/cuda/runtime.h"
#include "backends/packed_layout.h"
#include "program/batch.h"

/// A batch as kernels see it. Everything that changes between batches is read from device memory,
/// so one captured graph serves every batch of the same size.
namespace kamerton::cuda {

struct SegmentList {
  const PackedSegment* segments = nullptr;
  int count = 0;
  int most_rows = 0;
};

/// Addresses in the device's copy of a PackedBatch.
struct DeviceBatch {
  const std::int32_t* words = nullptr;
  const Token* tokens = nullptr;
  const std::int32_t* positions = nullptr;
  const std::int32_t* media_rows = nullptr;  ///< Null if the batch has no media.
  const std::int32_t* last_seen = nullptr;
  const std::int32_t* places = nullptr;
  const std::int32_t* span_shifts = nullptr;
  const PackedOutput* requests = nullptr;
  SegmentList single_rows;
  SegmentList prompts;  ///< The segments with several rows.
  /// Batch::memories: one for each row if there are no prompts, or else as the batch has them.
  SegmentList memories;
  int rows = 0;
  int outputs = 0;
  bool decodes = false;  ///< See Phase.
  int adapters = 0;      ///< 0 if every scale is.
  const float* row_scales = nullptr;
  const float* output_scales = nullptr;
};

/// `fetch_batch` reads this much before it knows the length.
inline constexpr int batch_granule_bytes = 4096;

/// Copies a packed batch from pinned memory. Later kernels may read the copy before they await
/// their inputs.
void fetch_batch(Stream& stream, const std::byte* pinned, std::byte* device);

/// An Unfold op.
struct Unfolding {
  const float* input = nullptr;
  float* output = nullptr;
  int width = 0;  ///< Of the input.
  int before = 0;
  int after = 0;
};

void unfold_rows(Stream& stream, const DeviceBatch& batch, const Unfolding& unfolding);

/// Moves the rows that need output to the front.
void keep_outputs(Stream& stream, const DeviceBatch& batch, float* rows, int width);

}  // namespace kamerton::cuda
