#pragma once

#include <cstdint>

#include "backends/cuda/runtime.h"
#include "program/batch.h"

/// A batch as kernels see it. Everything that changes between steps is read from device memory, so
/// one captured graph serves every step of the same size.
namespace kamerton::cuda {

/// A Segment. Offsets here count words from Step::words.
struct Sequence {
  int first_row;
  int rows;
  int position;
  int pages_offset;
  StateId state;
};

/// An OutputRequest.
struct Request {
  int row;
  int candidates;
  int adjustments;
  int adjustments_offset;
  int allowed_offset;  ///< 0 for no mask.
};

struct SequenceList {
  const Sequence* sequences = nullptr;
  int count = 0;
  int most_rows = 0;
};

struct Step {
  const std::int32_t* words = nullptr;
  const Token* tokens = nullptr;
  const std::int32_t* positions = nullptr;
  const Request* requests = nullptr;
  SequenceList single_rows;
  SequenceList prompts;  ///< The sequences with several rows.
  /// Batch::memories: one for each row if there are no prompts, or else as the batch has them.
  SequenceList memories;
  int rows = 0;
  int outputs = 0;
};

/// `fetch_step` reads this much before it knows the length.
inline constexpr int step_granule_bytes = 4096;

/// Copies a step from pinned memory; its first word is its length in words. Later kernels may read
/// the copy before they await their inputs.
void fetch_step(Stream& stream, const std::byte* pinned, std::byte* device);

/// An Unfold op.
struct Unfolding {
  const float* input = nullptr;
  float* output = nullptr;
  int width = 0;  ///< Of the input.
  int before = 0;
  int after = 0;
};

void unfold_rows(Stream& stream, const Step& step, const Unfolding& unfolding);

/// Moves the rows that need output to the front.
void keep_outputs(Stream& stream, const Step& step, float* rows, int width);

}  // namespace kamerton::cuda
