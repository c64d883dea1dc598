#pragma once

#include <array>
#include <cstdint>

#include "backends/cuda/kernels/batch.h"

/// The kernels behind Select.
namespace kamerton::cuda {

/// What one warp found in its share of a row of logits.
struct ChunkSummary {
  std::uint64_t best;
  float top;
  float sum;  ///< Of exp(logit - top).
};

inline constexpr int select_chunks = 256;

struct SelectResult {
  int count;
  float log_denominator;
  std::array<Candidate, max_candidates> candidates;
};

struct Selector {
  float* logits = nullptr;
  int vocabulary = 0;
  ChunkSummary* summaries = nullptr;  ///< [output][select_chunks]
  SelectResult* results = nullptr;    ///< One per output, in pinned memory.
  float soft_cap = 0;
};

void select(Stream& stream, const Selector& selector, const DeviceBatch& batch);

}  // namespace kamerton::cuda
