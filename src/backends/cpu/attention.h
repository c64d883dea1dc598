#pragma once

#include <memory>

#include "backends/cpu/kv_cache.h"
#include "backends/cpu/rotations.h"
#include "backends/cpu/step.h"

namespace kamerton::cpu {

/// Adds a layer to `cache`. `rotations` must serve the op's Rope.
std::unique_ptr<Step> make_attention(const AttentionOp& op, const Settings& settings,
                                     KvCache& cache, Rotations& rotations);

}  // namespace kamerton::cpu
