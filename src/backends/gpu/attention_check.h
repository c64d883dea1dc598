#pragma once

#include <functional>
#include <vector>

#include "backends/gpu/attention_kernels.h"

namespace kamerton::gpu {

/// The most splits that a launch under `check_attention` may use.
constexpr int checked_splits = 3;

using AttentionLaunch = std::function<void(Queue&, const AttentionOperands&, const DeviceBatch&)>;

/// Runs a kernel that was built for `op` on random heads, with one KV head, a causal mask and
/// nothing to prepare. Throws DeviceError unless it agrees with the host. `segments` need no pages.
void check_attention(Resources& resources, const AttentionOp& op, int value_width,
                     std::vector<Segment> segments, const AttentionLaunch& launch);

}  // namespace kamerton::gpu
