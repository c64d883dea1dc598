#pragma once

#include <memory>

#include "backends/cpu/kv_cache.h"
#include "backends/cpu/operation.h"
#include "backends/cpu/rotations.h"

namespace kamerton::cpu {

/// `rotations` must serve the op's Rope. Only the first `value_width` elements of each head of the
/// output are written. If the heads have no gates, the output may be the input of an op that stores
/// nothing.
std::unique_ptr<Operation> make_attention(const AttentionOp& op, const Settings& settings,
                                          KvCache& cache, int layer, Rotations& rotations,
                                          int value_width);

}  // namespace kamerton::cpu
