#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "backends/reference/numerics.h"

namespace kamerton::reference {

/// The keys or the values of one op: a view into pages in the device-neutral layout.
struct CacheView {
  CacheGroup group = CacheGroup::full;
  std::span<std::byte> pages;
  std::size_t page_bytes = 0;
  std::size_t offset = 0;  ///< Of this part within each page.
  WeightFormat format = WeightFormat::f16;
};

/// The first position that a token sees.
int oldest_seen(const AttentionOp& op, int position);

void attention(const AttentionOp& op, const Batch& batch, const Operands& rows,
               const CacheView& keys, const CacheView& values, int threads);
void latent_attention(const LatentAttentionOp& op, const Segment& segment, const Operands& rows,
                      const CacheView& cache, int threads);
void choose_spans(const IndexOp& op, const Batch& batch, const Segment& segment,
                  const Operands& rows, const CacheView& cache, int threads);

}  // namespace kamerton::reference
