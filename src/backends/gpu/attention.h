#pragma once

#include <memory>
#include <span>

#include <vector>

#include "backends/gpu/attention_kernels.h"

/// What the other ops with a paged cache share with Attention.
namespace kamerton::gpu {

AttentionShape shape_of(const AttentionOp& op);

/// What kernels/heads.cl takes as `frequencies`.
std::vector<float> frequencies_and_axes(const Rope& rope);

/// What stands in for an Attention op's activations and cache.
struct AttentionBuffers {
  const Buffer& input;
  const Buffer& output;
  std::span<const Slots> cache;
  /// Less than a head's width if the cache has no values. They are then the start of the keys.
  int value_width;
};

std::unique_ptr<Operation> make_attention(Resources& resources, const AttentionOp& op,
                                          const AttentionBuffers& buffers);

}  // namespace kamerton::gpu
